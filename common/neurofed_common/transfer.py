"""Payloads in chunks: sent from any offset, and spooled to a file until they are whole."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from neurofed_common.tensors import MAX_PAYLOAD_BYTES, Layout, Payload, TensorError, Tensors
from neurofed_common.v1.tensors_pb2 import FilePart
from neurofed_common.weights import Noted

CHUNK_BYTES = 2**20  # large enough to hide the cost of a message, small enough to stay in the CPU's cache


class DigestError(TensorError):
    """A payload that is not the one its manifest describes. Sending it again may help."""


def chunks(payload: Payload, offset: int = 0) -> Iterator[tuple[int, bytes]]:
    """Each chunk from `offset` on, with where it starts."""
    for start in range(offset, len(payload), CHUNK_BYTES):
        yield start, payload[start : start + CHUNK_BYTES].tobytes()


def file_parts(files: Iterable[Noted]) -> Iterator[FilePart]:
    for tensors, notes in files:
        yield FilePart(header=FilePart.Header(notes=json.dumps(notes), manifest=tensors.manifest))
        yield from (FilePart(chunk=chunk) for _, chunk in chunks(tensors.payload))


class ArrivingFiles:
    """The other end of `file_parts`, in memory."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._files: list[tuple[FilePart.Header, Layout, bytearray]] = []

    def add(self, part: FilePart) -> None:
        if part.HasField("header"):
            self._files.append((part.header, Layout.from_manifest(part.header.manifest), bytearray()))
            if (
                len(self._files) > self._most
                or sum(layout.nbytes for _, layout, _ in self._files) > 2 * MAX_PAYLOAD_BYTES
            ):
                raise TensorError("There are more files than the plan names, or they are too large.")
        elif self._files and len(self._files[-1][2]) + len(part.chunk) <= self._files[-1][1].nbytes:
            self._files[-1][2].extend(part.chunk)
        else:
            raise TensorError("A file is longer than its manifest says.")

    def verified(self) -> list[Noted]:
        files = []
        for header, layout, payload in self._files:
            tensors = Tensors(layout, np.frombuffer(payload, np.uint8))
            try:
                notes = json.loads(header.notes)
            except (ValueError, RecursionError):
                notes = None
            if len(payload) != layout.nbytes or tensors.digest != header.manifest.digest or not isinstance(notes, dict):
                raise DigestError("A file was damaged on its way. Try again.")
            files.append(Noted(tensors, notes))
        return files


class Spool:
    """A payload that is arriving. It carries on from whatever an earlier process left in the file."""

    def __init__(self, path: Path, layout: Layout, digest: str) -> None:
        self.path = path
        self.layout = layout
        self.digest = digest
        path.touch(mode=0o600)
        self.offset = path.stat().st_size
        self._hasher = layout.hasher().update_mmap(path)

    @property
    def whole(self) -> bool:
        return self.offset >= self.layout.nbytes

    def append(self, chunk: bytes) -> None:
        if self.offset + len(chunk) > self.layout.nbytes:
            raise TensorError("the payload is longer than its manifest says")
        with self.path.open("ab") as file:
            file.write(chunk)
        self._hasher.update(chunk)
        self.offset += len(chunk)

    def verified(self) -> Tensors:
        """The whole payload. If its digest is wrong, the spool starts again from nothing."""
        if self.offset != self.layout.nbytes or self._hasher.hexdigest() != self.digest:
            self.path.write_bytes(b"")
            self.offset, self._hasher = 0, self.layout.hasher()
            raise DigestError("the tensors do not match their digest")
        return Tensors.from_file(self.layout, self.path)
