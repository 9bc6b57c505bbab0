"""A coordinator's state folder as one archive, which can be taken while it serves.

The archive is a gzipped tar file: `backup.json`, then the folder's files under `state/`, then `SHA256SUMS`.
"""

import gzip
import hashlib
import io
import json
import os
import resource
import shutil
import sqlite3
import tarfile
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from neurofed_common.audit import AuditLog
from neurofed_common.errors import NeuroFedError, require_format
from neurofed_common.files import make_folder, replacing, taking_turns
from neurofed_coordinator.server import STATE_FORMAT

FORMAT = 1
_HEADER, _FILES, _DIGESTS = "backup.json", "state", "SHA256SUMS"
_DATABASE, _MARKER = "coordinator.sqlite", "format"
_NOT_COPIED = {"lock", "spool", "lost+found", _DATABASE, f"{_DATABASE}-wal", f"{_DATABASE}-shm"}
_BLOCK_BYTES = 2**20
_MAX_HEADER_BYTES = 4096
_LOCK_SECONDS = 60


class _Held(NamedTuple):
    """An open file, which outlives its deletion, and its size then, which leaves out what is appended later."""

    name: str
    file: IO[bytes]
    size: int


class _Hashing(io.RawIOBase):
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.hash = hashlib.sha256()

    def read(self, size: int = -1) -> bytes:
        block = self._file.read(size)
        self.hash.update(block)
        return block

    def line(self, name: str) -> bytes:
        return f"{self.hash.hexdigest()}  {name}\n".encode()


def _lasting_files(folder: Path, skipped: set[str]) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.name not in skipped and not path.name.startswith("."):  # drafts are hidden
            yield from _lasting_files(path, set()) if path.is_dir() else [path]


def _hold(name: str, path: Path, stack: ExitStack) -> _Held:
    file = stack.enter_context(path.open("rb"))
    return _Held(name, file, os.fstat(file.fileno()).st_size)


def _snapshot(state: Path, stack: ExitStack) -> list[_Held]:
    """The folder as it was at one moment.

    A checkpoint is in place before its round is committed, and is deleted only after a later commit. So while
    nothing can be committed, every file that the database names is there to be opened.
    """
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # every run leaves files, and they are all open at once
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    held, copy = [], Path(stack.enter_context(tempfile.TemporaryDirectory()), _DATABASE)
    with closing(sqlite3.connect(state / _DATABASE)) as reader:
        with closing(sqlite3.connect(state / _DATABASE, timeout=_LOCK_SECONDS)) as writer, ExitStack() as audit:
            writer.execute("BEGIN IMMEDIATE")
            if (log := AuditLog(state).path).exists():  # so that its head matches its last line
                audit.enter_context(taking_turns(log))
            reader.execute("BEGIN")
            reader.execute("SELECT count(*) FROM sqlite_master").fetchall()  # a transaction begins at its first read
            for path in _lasting_files(state, _NOT_COPIED):
                with suppress(FileNotFoundError):
                    held.append(_hold(path.relative_to(state).as_posix(), path, stack))
        with closing(sqlite3.connect(copy)) as target:
            reader.backup(target)
    return [*held, _hold(_DATABASE, copy, stack)]


def _add(archive: tarfile.TarFile, name: str, file: IO[bytes], size: int) -> bytes:
    entry, content = tarfile.TarInfo(name), _Hashing(file)
    entry.size, entry.mode, entry.mtime = size, 0o600, int(time.time())
    archive.addfile(entry, content)
    return content.line(name)


def _require_coordinator(marker: Path, what: object) -> None:
    party, _, version = marker.read_text().strip().rpartition(" ") if marker.is_file() else ("", "", "")
    if party != "neurofed coordinator" or not version.isdecimal() or not marker.with_name(_DATABASE).is_file():
        raise NeuroFedError(f"{what} is not a coordinator's state. Check the path.")
    if int(version) > STATE_FORMAT:
        require_format(what, int(version), STATE_FORMAT)


def write_backup(state: Path, out: IO[bytes]) -> None:
    _require_coordinator(state / _MARKER, state)
    with ExitStack() as stack:
        try:
            files = _snapshot(state, stack)
        except sqlite3.Error as error:
            raise NeuroFedError(
                f"Cannot copy {state / _DATABASE}: {error}. Back up as the coordinator's own user, "
                f"with room for that file in {tempfile.gettempdir()}."
            ) from None
        # Weights do not compress. gzip is here for its checksum, which also covers tar's own bytes.
        with (
            gzip.GzipFile("", "wb", compresslevel=0, fileobj=out) as stream,
            tarfile.open(fileobj=stream, mode="w|") as archive,
        ):
            header = json.dumps({"format": FORMAT}).encode()
            digests = _add(archive, _HEADER, io.BytesIO(header), len(header))
            digests += b"".join(_add(archive, f"{_FILES}/{name}", file, size) for name, file, size in files)
            _add(archive, _DIGESTS, io.BytesIO(digests), len(digests))


def _extract(entry: tarfile.TarInfo, content: _Hashing, folder: Path) -> None:
    top, *parts = PurePosixPath(entry.name).parts
    if top != _FILES or not parts or ".." in parts:
        raise ValueError(f"{entry.name!r} lies outside the state folder")
    for part in parts[:-1]:
        make_folder(folder := folder / part)
    with replacing(folder / parts[-1]) as draft:
        draft.touch(mode=0o600)
        with draft.open("wb") as file:
            shutil.copyfileobj(content, file, _BLOCK_BYTES)


def _unpack(archive: tarfile.TarFile, folder: Path, what: str) -> None:
    digests = bytearray()
    for entry in archive:
        if not entry.isreg() or (file := archive.extractfile(entry)) is None:
            raise ValueError(f"{entry.name!r} is not a plain file")
        content = _Hashing(file)
        if not digests:
            header = json.loads(content.read(_MAX_HEADER_BYTES)) if entry.name == _HEADER else None
            if not isinstance(header, dict):
                raise ValueError(f"it does not start with {_HEADER}")
            require_format(what, header.get("format"), FORMAT)
        elif entry.name == _DIGESTS:
            if file.read(len(digests) + 1) != digests or archive.next():
                raise ValueError("its files do not match their digests")
            return
        else:
            _extract(entry, content, folder)
        digests += content.line(entry.name)
    raise ValueError("it is cut short")


def _read(source: IO[bytes], folder: Path, what: str) -> None:
    try:
        with gzip.GzipFile(fileobj=source, mode="rb") as stream, tarfile.open(fileobj=stream, mode="r|") as archive:
            _unpack(archive, folder, what)
            while stream.read(_BLOCK_BYTES):  # gzip compares its checksum at the end
                pass
    except (ValueError, EOFError, RecursionError, tarfile.TarError, gzip.BadGzipFile, zlib.error) as error:
        reason = "it is cut short" if isinstance(error, EOFError) else error
        raise NeuroFedError(
            f"{what} is damaged, or is not from `neurofed backup`: {reason}. Copy it again, or use another backup."
        ) from None
    _require_coordinator(folder / _MARKER, what)


def restore_backup(source: IO[bytes], state: Path, what: str) -> None:
    """Fill a new or empty folder. `what` names the source in errors."""
    is_new = not state.exists()
    state.mkdir(mode=0o700, parents=True, exist_ok=True)
    if found := sorted(entry.name for entry in state.iterdir() if entry.name != "lost+found"):
        raise NeuroFedError(f'{state} holds "{found[0]}" already. Restore into a new or empty folder.')
    # Inside, since the folder may be a mount point. In plain sight, so that no coordinator starts afresh there.
    draft = state / "unfinished-restore"
    draft.mkdir(mode=0o700)
    try:
        _read(source, draft, what)
    except BaseException:
        shutil.rmtree(state if is_new else draft)
        raise
    for path in set(draft.iterdir()) - {draft / _MARKER}:
        path.rename(state / path.name)
    with replacing(state / _MARKER) as marker:  # last, since a coordinator refuses files that come without it
        (draft / _MARKER).rename(marker)
        draft.rmdir()
