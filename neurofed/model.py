"""A trained model on this machine, and its way from a dataset's files to its outputs."""

import logging
import tempfile
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from neurofed.defaults import StrPath
from neurofed.harmonising import adjuster
from neurofed.site_cache import site_cache
from neurofed_common import extras
from neurofed_common.allocator import keeping_freed_memory
from neurofed_common.errors import NeuroFedError
from neurofed_common.model_card import MODEL_FILE, ModelCard
from neurofed_common.plan_parts import Connectomes
from neurofed_common.tensors import Tensors
from neurofed_common.weights import load_weights
from neurofed_node import machine
from neurofed_node.connectomes.atlas_map import AtlasMap
from neurofed_node.datasets.dataset import Dataset
from neurofed_node.datasets.findings import Findings
from neurofed_node.inputs import Inputs
from neurofed_node.inputs.anatomy import Anatomy
from neurofed_node.inputs.cache import TensorCache
from neurofed_node.inputs.connectomes import MappedConnectomes
from neurofed_node.outputs import Floats
from neurofed_node.training.learner import Learner, build_learner

log = logging.getLogger(__name__)

_SCANS_AT_ONCE = 200  # bounds the temporary disk space


def model_file(run: StrPath) -> Path:
    path = Path(run) if Path(run).is_file() else Path(run, MODEL_FILE)
    if not path.exists():
        raise NeuroFedError(f"{run} has no {MODEL_FILE}. Give the folder that `neurofed run` or `fetch` wrote.")
    return path


class Model(NamedTuple):
    weights: Tensors
    card: ModelCard
    folder: Path

    @classmethod
    def load(cls, run: StrPath) -> "Model":
        path = model_file(run)
        weights, notes = load_weights(path)
        if "matched" in notes:
            raise NeuroFedError(f"{run} is a matched model, which only `predict` takes. Give one of its sources.")
        return cls(weights, ModelCard.from_notes(notes, path), path.parent)

    @property
    def map_files(self) -> list[Path]:
        return [path for name in self.card.plan.maps if (path := self.folder / Path(name).name).exists()]

    def scans_in(self, dataset: Dataset, maps: Iterable[StrPath] = ()) -> Inputs:
        """Refuses scans that cannot be prepared as the model's own were. Maps to other atlases are passed over."""
        own, wanted = self.card.preprocessing, self.card.plan.input
        scans: Inputs
        if isinstance(wanted, Connectomes):
            loaded = [AtlasMap.load(Path(path)) for path in (*self.map_files, *maps)]
            scans = MappedConnectomes(
                dataset,
                wanted,
                [m for m in loaded if m.notes.target.casefold() == wanted.atlas.casefold()],
                own.regions,
            )
        else:
            scans = Anatomy(
                dataset, wanted.model_copy(update={"preprocess": "mni" if own.registered else "none"}), own.detour
            )
        if scans.prepared != own:
            cure = "Give it the raw scans" if not scans.preprocesses else "Use the NeuroFed that trained it"
            raise NeuroFedError(
                f"The model's scans were {own}, and those in {dataset.root} would be {scans.prepared}. {cure}."
            )
        return scans

    def learner(self) -> Learner:
        learner = build_learner(self.card.plan, self.card.preprocessing)
        learner.start_from(extras.without(self.weights), keep_head=True)
        return learner

    def outputs(
        self, dataset: Dataset, maps: Iterable[StrPath] = (), site: str | None = None, store: Path | None = None
    ) -> Findings[Floats]:
        """`site` is the one that the scans come from, if the model has ComBat's adjustment for it."""
        scans, learner, plan = self.scans_in(dataset, maps), self.learner(), self.card.plan
        if plan.training.batch_norm == "local" and not self.card.own:
            log.warning(
                "Each site had BatchNorm layers of its own, and this model has only their mean, so the report's errors "
                "do not hold for it. A site that trained has its model in own-model, beside its own report."
            )
        if not plan.harmonise:
            return rows_of(dataset.root, scans, lambda paths: learner.predict(paths, lambda _: None), store)
        adjust = adjuster(plan, extras.group(self.weights, extras.COMBAT), dataset, site)
        found = rows_of(dataset.root, scans, learner.features, store)
        if found.values:
            names = [Path(str(row)) for row in range(len(found.values))]
            learner.substitute(dict(zip(names, adjust(found.values).astype(np.float32), strict=True)))
            found.values = dict(zip(found.values, learner.predict(names, lambda _: None), strict=True))
        return found


def rows_of(
    data: StrPath, scans: Inputs, compute: Callable[[list[Path]], Floats], store: Path | None = None
) -> Findings[Floats]:
    """What `compute` makes of each scan's tensor. Raw scans are preprocessed into `store`, if that is given."""
    found, waiting = Findings[Floats](), iter(scans.found.values)
    while chunk := list(islice(waiting, _SCANS_AT_ONCE)):
        with tempfile.TemporaryDirectory(prefix="neurofed-") as folder, keeping_freed_memory():
            # No copy of a scan is left behind, unless `local` keeps this dataset's already.
            kept = site_cache(data) / "preprocessed"
            into = kept if kept.exists() else store or Path(folder, "preprocessed")
            tensors = scans.tensors(chunk, TensorCache(Path(folder, "tensors")), into, machine.cores(), lambda _: None)
            rows = compute(list(tensors.values.values())) if tensors.values else np.empty(0)
        found.values |= zip(tensors.values, rows, strict=True)
        found.skipped |= tensors.skipped
        found.notes |= tensors.notes
        log.info("Read %d of %d scans.", len(found.values) + len(found.skipped), len(scans.found.values))
    return found.after(scans.found)
