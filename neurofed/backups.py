"""Backing up a coordinator, and restoring one."""

import sys
from pathlib import Path

from neurofed.defaults import StrPath
from neurofed_common.errors import NeuroFedError
from neurofed_common.files import replacing
from neurofed_coordinator.backup import restore_backup, write_backup


def backup(state: StrPath, *, out: StrPath) -> None:
    """Write a coordinator's state to the file `out`, or to standard output for `-`. It may be running."""
    if out == "-":
        if sys.stdout.isatty():
            raise NeuroFedError("A backup cannot go to a terminal. Redirect it to a file, and give `exec` no --tty.")
        write_backup(Path(state), sys.stdout.buffer)
        sys.stdout.buffer.flush()
        return
    path = Path(out).resolve()
    if path.is_relative_to(Path(state).resolve()):
        raise NeuroFedError(f"{out} is inside the state folder, and would be lost with it. Give another --out.")
    if not path.parent.is_dir() or (path.exists() and not path.is_file()):
        raise NeuroFedError(f"{out} cannot be the backup's file. Give --out a file in a folder that exists, or `-`.")
    with replacing(path) as draft:
        draft.touch(mode=0o600)
        with draft.open("wb") as file:
            write_backup(Path(state), file)


def restore(file: StrPath, *, state: StrPath) -> None:
    """Fill a new or empty state folder from a backup's file, or from standard input for `-`."""
    if file == "-":
        restore_backup(sys.stdin.buffer, Path(state), "The backup on standard input")
    else:
        with Path(file).open("rb") as source:
            restore_backup(source, Path(state), str(file))
