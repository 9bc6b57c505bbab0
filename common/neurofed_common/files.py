"""Files that survive a crash, and state folders that one process owns."""

import fcntl
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from neurofed_common.errors import NeuroFedError, require_format


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path, *, sync: bool = True) -> Iterator[Path]:
    """Yield a draft to write, which then takes the place of `path` whole or not at all.

    Without `sync` the file survives a killed process, but perhaps not a power cut.
    """
    draft = path.with_name(f".draft.{path.name}")  # hidden, and with the extension that writers go by
    try:
        yield draft
        if sync:
            _sync(draft)
        draft.replace(path)
        if sync:
            _sync(path.parent)
    finally:
        draft.unlink(missing_ok=True)


def make_folder(path: Path) -> None:
    """Durably create a folder, if it is not there."""
    path.mkdir(exist_ok=True)
    _sync(path.parent)


def empty_folder(folder: Path, keep: Collection[Path] = ()) -> None:
    """Delete the files in a folder, apart from those to keep."""
    for path in set(folder.iterdir()).difference(keep):
        path.unlink(missing_ok=True)


def write_private(path: Path, content: bytes) -> None:
    """Durably write a file that only this user can read."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with replacing(path) as draft:
        draft.touch(mode=0o600)
        draft.write_bytes(content)


@contextmanager
def taking_turns(lock_file: Path) -> Iterator[None]:
    """Wait until no other process holds this file."""
    with lock_file.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def stamp(path: Path) -> str:
    """Changes whenever the file does. Empty if there is no such file."""
    try:
        status = path.stat()
    except OSError:
        return ""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


@contextmanager
def state_folder(path: Path, party: str, version: int) -> Iterator[None]:
    """Create or open the state folder of a coordinator or node, and keep other processes out of it."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    marker = path / "format"
    with (path / "lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise NeuroFedError(f"Another process is using {path}. Stop it, or give another --state.") from None
        if not marker.exists():
            # Old files in a state folder get deleted, so it must not hold anything of the user's.
            if any(entry.name not in ("lock", "lost+found") and entry.name[0] != "." for entry in path.iterdir()):
                (path / "lock").unlink()
                raise NeuroFedError(f"{path} holds other files. Give --state a new or empty folder.")
            write_private(marker, f"neurofed {party} {version}\n".encode())
        owner, _, found = marker.read_text().strip().rpartition(" ")
        if owner != f"neurofed {party}":
            raise NeuroFedError(f"{path} is not a {party}'s state folder. Give each party its own --state.")
        require_format(path, int(found), version)
        yield
