"""Payloads in chunks: sent from any offset, and spooled to a file until they are whole."""

from collections.abc import Iterator
from pathlib import Path

from neurofed_common.tensors import Layout, Payload, TensorError, Tensors

CHUNK_BYTES = 2**20  # large enough to hide the cost of a message, small enough to stay in the CPU's cache


class DigestError(TensorError):
    """A payload that is not the one its manifest describes. Sending it again may help."""


def chunks(payload: Payload, offset: int = 0) -> Iterator[tuple[int, bytes]]:
    """Each chunk from `offset` on, with where it starts."""
    for start in range(offset, len(payload), CHUNK_BYTES):
        yield start, payload[start : start + CHUNK_BYTES].tobytes()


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
        if self._hasher.hexdigest() != self.digest:
            self.path.write_bytes(b"")
            self.offset, self._hasher = 0, self.layout.hasher()
            raise DigestError("the tensors do not match their digest")
        return Tensors.from_file(self.layout, self.path)
