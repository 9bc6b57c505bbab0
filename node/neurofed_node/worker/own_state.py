"""Tensors that a site keeps from round to round, and never sends. It may miss a round, or be killed in one."""

from pathlib import Path

from neurofed_common.tensors import Tensors
from neurofed_common.weights import load_weights, save_weights


class OwnState:
    def __init__(self, folder: Path, name: str, arm: int) -> None:
        self._folder, self._stem = folder, f"{name}-{arm}"

    def _files(self) -> dict[int, Path]:
        return {int(path.stem.rpartition("-")[2]): path for path in self._folder.glob(f"{self._stem}-*.safetensors")}

    def _latest(self, number: int) -> Path | None:
        files = self._files()
        return files.get(max((saved for saved in files if saved <= number), default=0))

    def after(self, number: int) -> Tensors | None:
        """As it stood after that round. None if the site had not trained by then."""
        return load_weights(path).tensors if (path := self._latest(number)) else None

    def save(self, number: int, tensors: Tensors, best: int = 0) -> None:
        """What the round began with stays, in case it is done again, and so does that of the `best` round."""
        for stale in set(self._files().values()) - {self._latest(number - 1), self._latest(best)}:
            stale.unlink()
        save_weights(self._folder / f"{self._stem}-{number}.safetensors", tensors)
