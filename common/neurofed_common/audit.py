"""A log that shows tampering: each line of JSON holds the digest of the line before it.

Whoever can write the file can also forge a whole new chain. That shows only against a digest that was noted
elsewhere, so sites send theirs with every answer, and it ends up in the coordinator's log and the run's result.
"""

import json
import os
from collections.abc import Iterator
from datetime import UTC, datetime
from io import BufferedRandom, BytesIO
from pathlib import Path
from typing import Any

from blake3 import blake3

from neurofed_common.errors import NeuroFedError, require_format
from neurofed_common.files import replacing, taking_turns

FORMAT = 1
_TAIL_BYTES = 2**12


class TamperedError(NeuroFedError):
    pass


def _digest(line: bytes) -> str:
    return blake3(line).hexdigest(16) if line else ""


def _last_line(file: BufferedRandom) -> bytes:
    """Also cuts off a line that a crash left unfinished. What it told of had not yet happened."""
    end, span = file.seek(0, os.SEEK_END), _TAIL_BYTES
    while True:
        file.seek(max(0, end - span))
        *lines, unfinished = file.read().split(b"\n")
        if len(lines) > 1 or span >= end:
            if unfinished:
                file.truncate(end - len(unfinished))
            return lines[-1] if lines else b""
        span *= 8


class AuditLog:
    """Several processes may add to one log."""

    def __init__(self, state: Path) -> None:
        self.path = state / "audit.jsonl"
        self._head = state / "audit.head"  # the last digest, or else the end of the log could be cut off unseen

    def _noted_head(self) -> str:
        return self._head.read_text(errors="replace") if self._head.exists() else ""

    def add(self, event: str, **facts: Any) -> str:
        """Durably add a line, and return its digest."""
        with taking_turns(self.path), self.path.open("a+b") as file:
            last, noted = _last_line(file), self._noted_head()
            previous = _digest(last)
            if noted not in ("", previous):
                file.seek(0)
                # A crash may leave the head behind. If it is nowhere, the end was cut off, and the gap must stay.
                previous = previous if any(_digest(line[:-1]) == noted for line in file) else noted
            entry = {"format": FORMAT, "time": datetime.now(UTC).isoformat(timespec="milliseconds"), "event": event}
            line = json.dumps(entry | facts | {"previous": previous}).encode()
            file.write(line + b"\n")
            file.flush()
            os.fdatasync(file.fileno())
            with replacing(self._head, sync=False) as draft:
                draft.write_text(_digest(line))
        return _digest(line)

    def read(self) -> Iterator[dict[str, Any]]:
        """Each entry with its `digest`. Raises TamperedError where the chain breaks."""
        noted, previous = self._noted_head(), ""  # first, since a running party may add lines meanwhile
        seen_head, number = False, 0
        with self.path.open("rb") if self.path.exists() else BytesIO() as file:
            for number, line in enumerate(file, start=1):
                if not line.endswith(b"\n"):
                    break
                try:
                    entry = json.loads(line)
                    intact = entry.pop("previous") == previous and entry["time"] and entry["event"]
                except (ValueError, KeyError, TypeError, AttributeError):
                    intact = False
                if not intact:
                    raise TamperedError(f"{self.path} was changed, or lost lines, at or just before line {number}.")
                require_format(self.path, entry.pop("format", None), FORMAT)
                previous = _digest(line[:-1])
                seen_head |= previous == noted
                yield entry | {"digest": previous}
        if not seen_head and (noted or number > 1):
            raise TamperedError(f"The end of {self.path} was changed or cut off, or {self._head.name} was.")
