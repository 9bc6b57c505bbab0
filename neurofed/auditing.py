"""Reading a node's or a coordinator's audit log."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from neurofed.defaults import StrPath
from neurofed_common.audit import AuditLog, TamperedError
from neurofed_common.errors import NeuroFedError


def audit(*, state: StrPath, run: str = "", expect: str | Iterable[str] = ()) -> list[dict[str, Any]]:
    """Verify the whole log, and return its entries, or those of one run.

    `expect` has digests that were noted elsewhere, as in a run's result.json. A log that was written anew lacks them.
    """
    log, entries = AuditLog(Path(state)), []
    if not log.path.exists():
        used = "If anything has happened there, it was deleted."
        cure = used if Path(state, "format").exists() else "Give --state the state folder of a node or a coordinator."
        raise NeuroFedError(f"{state} has no audit log. {cure}")
    missing = set(expect.replace(",", " ").split() if isinstance(expect, str) else expect)
    for entry in log.read():
        missing.discard(entry["digest"])
        if run in ("", entry.get("run")):
            entries.append(entry)
    if missing:
        raise TamperedError(
            f"{log.path} has no line with the digest {min(missing)}. It was written anew, or is another's."
        )
    return entries
