"""A coordinator or node as a child process, which never outlives its parent."""

import json
import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from neurofed_common.errors import NeuroFedError

log = logging.getLogger(__name__)

_STOP_SECONDS = 10


class Party:
    def __init__(
        self, name: str, arguments: list[str], on_exit: Callable[["Party"], None], environment: dict[str, str]
    ) -> None:
        """`arguments` are a coordinator's state folder, or the files of a node's settings and its invitation.

        Its warnings are logged here under `name`.
        """
        self.name = name
        self.last_words: list[str] = []
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "neurofed.party", *arguments],
            stdin=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            env=os.environ | environment,
            start_new_session=True,  # Ctrl-C is for the parent, which first saves what has been trained
        )
        self._relay = threading.Thread(target=self._read_log, args=(on_exit,), daemon=True)
        self._relay.start()

    def _read_log(self, on_exit: Callable[["Party"], None]) -> None:
        assert self._process.stderr
        said: set[str] = set()
        for line in self._process.stderr:
            try:
                entry = json.loads(line)
                level, message = logging.getLevelNamesMapping()[entry["level"]], entry["message"]
            except (ValueError, TypeError, KeyError):
                self.last_words.append(line.rstrip())
                continue
            if level >= logging.WARNING and message not in said:  # a series of runs would repeat itself
                said.add(message)
                log.log(level, "%s: %s", self.name, f"{message}\n{entry.get('traceback', '')}".strip())
        on_exit(self)

    def stop(self) -> None:
        with self._process:
            self._process.terminate()
            self._relay.join(_STOP_SECONDS)
            self._process.kill()


def _stop_with_parent() -> None:
    while os.read(0, 1):
        pass
    os.kill(os.getpid(), signal.SIGTERM)


def _serve(first: str, invitation: str | None = None) -> None:
    from neurofed import servers

    if invitation is None:
        servers.coordinator(first, listen="127.0.0.1:0", metrics="off", log_format="json")
    else:
        from neurofed_node.settings import SiteSettings

        servers.serve_site(SiteSettings.model_validate_json(Path(first).read_bytes()), invitation)


if __name__ == "__main__":
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    try:
        _serve(*sys.argv[1:])
    except (NeuroFedError, OSError) as error:
        sys.exit(str(error))
