"""Runs at rest: their records in SQLite, and their checkpoints in safetensors files."""

import logging
import shutil
import sqlite3
from pathlib import Path
from typing import NamedTuple

from neurofed_common import extras
from neurofed_common.errors import NeuroFedError
from neurofed_common.files import make_folder, replacing
from neurofed_common.plan import parse_plan
from neurofed_common.runs import rounds_done
from neurofed_common.tensors import Array, Tensors
from neurofed_common.v1.run_pb2 import RUN_STATUS_QUEUED, RUN_STATUS_RUNNING, Round, Run
from neurofed_common.weights import Noted, load_weights, save_weights

log = logging.getLogger(__name__)

_RESIDUAL = ".residual"


class DamagedError(NeuroFedError):
    """A file that the run cannot go on without, until the operator puts it back."""


class Checkpoint(NamedTuple):
    model: Tensors  # as the sites get it
    state: dict[str, Array]  # the strategy's
    residual: Array | None = None  # what compression has left out of the model


def _twin(path: Path) -> Path:
    return path.with_suffix(".twin")


def _copy(source: Path, target: Path, *, sync: bool) -> None:
    with replacing(target, sync=sync) as draft:
        shutil.copyfile(source, draft)


def _save(path: Path, file: Noted) -> None:
    """Twice, so that one damaged file loses no round. The twin is not for power cuts, so it is not synced."""
    save_weights(path, *file)
    _copy(path, _twin(path), sync=False)


def _load(path: Path) -> Noted:
    try:
        return load_weights(path)
    except (NeuroFedError, FileNotFoundError):
        try:
            file = load_weights(_twin(path))
        except (NeuroFedError, FileNotFoundError):
            raise DamagedError(
                f"Both copies of the coordinator's {path.name} are damaged. Ask its operator to restore a backup."
            ) from None
    log.warning("%s was damaged, and has been mended from its second copy. Check the disk.", path)
    _copy(_twin(path), path, sync=True)
    return file


class RunStore:
    def __init__(self, database: sqlite3.Connection, folder: Path) -> None:
        self._database = database
        self._folder = folder
        make_folder(folder)

    def _select(self, clause: str, *values: object) -> list[Run]:
        return [Run.FromString(row) for (row,) in self._database.execute(f"SELECT record FROM runs {clause}", values)]

    def runs(self) -> list[Run]:
        return self._select("ORDER BY position")

    def unfinished(self) -> list[Run]:
        return self._select("WHERE status IN (?, ?) ORDER BY position", RUN_STATUS_QUEUED, RUN_STATUS_RUNNING)

    def find(self, reference: str, submitter: str = "") -> Run:
        """The run with this id, or else the submitter's newest: of this name, if one is given."""
        found = self._select("WHERE id = ?", reference) or self._select(
            "WHERE ?1 IN (name, '') AND submitter = ?2 ORDER BY position DESC LIMIT 1",
            reference,
            submitter,
        )
        if found:
            return found[0]
        if reference:
            raise NeuroFedError(f'You have no run "{reference}". `neurofed runs` lists them.')
        raise NeuroFedError("You have no runs of your own. `neurofed runs` lists everyone's ids.")

    def rounds(self, run_id: str, after: int = 0, limit: int = -1) -> list[Round]:
        """In the order in which they finished. `after` counts over all arms."""
        query = "SELECT record FROM rounds WHERE run = ? AND number > ? ORDER BY number LIMIT ?"
        return [Round.FromString(row) for (row,) in self._database.execute(query, (run_id, after, limit))]

    def save(self, run: Run, finished: Round | None = None) -> None:
        """Commit the run, and with it a round whose checkpoint has been saved."""
        with self._database:
            self._database.execute(
                "INSERT INTO runs (id, name, submitter, status, record) VALUES (?, ?, ?, ?, ?) "
                "ON CONFLICT (id) DO UPDATE SET status = excluded.status, record = excluded.record",
                (run.id, run.name, run.submitter, run.status, run.SerializeToString()),
            )
            if finished:
                row = (run.id, rounds_done(run), finished.SerializeToString())
                self._database.execute("INSERT INTO rounds VALUES (?, ?, ?)", row)

    def _checkpoint(self, run_id: str, arm: int, number: int) -> Path:
        return self._folder / f"{run_id}.{arm}.{number}.safetensors"

    def save_checkpoint(self, run_id: str, arm: int, number: int, checkpoint: Checkpoint) -> None:
        owed = {} if checkpoint.residual is None else {_RESIDUAL: checkpoint.residual}
        whole = extras.joined(checkpoint.model, extras.STATE, checkpoint.state | owed)
        _save(self._checkpoint(run_id, arm, number), Noted(whole, {}))

    def resume(self, run_id: str, arm: int, number: int) -> Checkpoint:
        whole = _load(self._checkpoint(run_id, arm, number)).tensors
        state = {name: array.copy() for name, array in extras.group(whole, extras.STATE).items()}
        residual = state.pop(_RESIDUAL, None)
        return Checkpoint(extras.without(whole, extras.STATE), state, residual)

    def load_checkpoint(self, run_id: str, arm: int, number: int) -> Tensors:
        """As a researcher gets it: with what ComBat fitted, and without what only training needs."""
        weights, harmonised = self.resume(run_id, arm, number).model, parse_plan(self.find(run_id).plan).harmonise
        fitted = self.load_combat(run_id).arrays() if harmonised else {}
        return extras.joined(extras.without(weights), extras.COMBAT, fitted)

    def _combat(self, run_id: str) -> Path:
        return self._folder / f"{run_id}.combat.safetensors"

    def save_combat(self, run_id: str, fitted: Tensors) -> None:
        _save(self._combat(run_id), Noted(fitted, {}))

    def load_combat(self, run_id: str) -> Tensors:
        return _load(self._combat(run_id)).tensors

    def _attachment(self, run_id: str, index: int) -> Path:
        return self._folder / f"{run_id}.attachment-{index}.safetensors"

    def save_attachment(self, run_id: str, index: int, file: Noted) -> None:
        _save(self._attachment(run_id, index), file)

    def load_attachment(self, run_id: str, index: int) -> Noted:
        return _load(self._attachment(run_id, index))

    def prune(self, run: Run) -> None:
        """Keep the best federated model, and the best and latest of an arm that is not yet tested."""
        kept = {self._checkpoint(run.id, 0, run.fits[0].best_round)}
        for arm, fit in enumerate(run.fits):
            if not fit.tested:
                kept |= {self._checkpoint(run.id, arm, number) for number in (fit.best_round, fit.finished_rounds)}
        for path in set(self._folder.glob(f"{run.id}.[0-9]*")) - kept - set(map(_twin, kept)):
            path.unlink(missing_ok=True)
