"""A whole federation on one machine: real coordinator and node processes, over mutual TLS on loopback."""

import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from neurofed import control, defaults
from neurofed.defaults import StrPath
from neurofed.party import Party
from neurofed.results import RunResult
from neurofed.run_folder import require_free
from neurofed_common.errors import NeuroFedError
from neurofed_common.identity import OWNER_FILE
from neurofed_common.text import check_member_name

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05


class _Parties:
    """The federation's processes. If one of them ends, so does the run."""

    def __init__(self, stack: ExitStack) -> None:
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="neurofed-")))
        self.state = self.folder / "coordinator"
        self.run_id = ""
        self._stack = stack
        self._ended: list[Party] = []

    def start(self, name: str, *arguments: str) -> None:
        self._stack.callback(Party(name, list(arguments), self._on_exit).stop)

    def _on_exit(self, party: Party) -> None:
        self._ended.append(party)
        if party.name == "coordinator":
            (self.state / OWNER_FILE).unlink(missing_ok=True)  # so that nothing waits for it to come back
        elif self.run_id:
            with suppress(NeuroFedError):
                control.cancel(self.run_id, state=self.state)

    def require_alive(self) -> None:
        for party in self._ended:
            raise NeuroFedError(f"{party.name}: " + ("\n".join(party.last_words) or "its process was killed."))

    def wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self.require_alive()
            time.sleep(_POLL_SECONDS)


def local(
    plan: control.PlanSource,
    sites: Mapping[str, StrPath],
    *,
    out: StrPath,
    split_seed: int = 0,
    labels: str | Iterable[str] | None = None,
    min_subjects: int = defaults.MIN_SUBJECTS,
    missing_values: Iterable[float] = (),
    real_values: Iterable[float] = (),
    overwrite: bool = False,
    progress: bool = True,
) -> RunResult:
    """Train a plan across BIDS folders, given by site name, and write the run's folder to `out`."""
    plan = control.as_plan(plan)
    if not sites:
        raise NeuroFedError("There are no sites. Give --site NAME=FOLDER for each.")
    names = {check_member_name(name).casefold() for name in sites}
    if len(names) < len(sites) or len({Path(data).resolve() for data in sites.values()}) < len(sites):
        raise NeuroFedError("Two sites have the same name or the same folder. Give each its own.")
    require_free(Path(out), overwrite)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    node_options = [
        f"--labels={labels if isinstance(labels, str) else ','.join(labels or [plan.label])}",
        f"--min-subjects={min_subjects}",
        f"--missing-values={','.join(map(str, missing_values))}",
        f"--real-values={','.join(map(str, real_values))}",
        f"--split-seed={split_seed}",
        f"--threads={max(1, cores // len(sites))}",
    ]
    with ExitStack() as stack:
        parties = _Parties(stack)
        state = parties.state
        parties.start("coordinator", "coordinator", f"--state={state}", "--listen=127.0.0.1:0", "--metrics=off")
        parties.wait_until((state / OWNER_FILE).exists)
        for index, (name, data) in enumerate(sites.items()):
            invitation = parties.folder / f"{index}.invitation"
            invitation.write_text(control.invite(name, state=state))
            own_options = f"--data={data}", f"--state={parties.folder / str(index)}", f"--invite={invitation}"
            parties.start(f'Site "{name}"', "node", *own_options, *node_options)
        parties.wait_until(lambda: all(site.state == "online" for site in control.sites(state=state)))

        run_id = parties.run_id = control.submit(plan, state=state)
        try:
            parties.require_alive()
            return control.watch(run_id, out=out, overwrite=overwrite, progress=progress, state=state)
        except (KeyboardInterrupt, SystemExit, OSError):  # the last, from a terminal that has closed
            log.warning("Saving the best model so far.")
            with suppress(NeuroFedError):  # the federation ends with this process, so save what there is
                control.cancel(run_id, state=state)
                control.fetch(run_id, out=out, overwrite=overwrite, state=state)
                log.warning("It is in %s.", out)
            raise
        except NeuroFedError:
            parties.require_alive()
            raise
        finally:
            parties.run_id = ""
