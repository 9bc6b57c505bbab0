"""A study's scans as its source models see them, and as they are."""

import tempfile
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np

from neurofed.defaults import StrPath
from neurofed.model import Model, rows_of
from neurofed_common.errors import NeuroFedError
from neurofed_common.model_card import ModelCard
from neurofed_common.plan import parse_plan
from neurofed_common.plan_parts import Connectomes, Label
from neurofed_node.connectomes.files import atlas_of
from neurofed_node.datasets.bids import Scan
from neurofed_node.datasets.dataset import Dataset
from neurofed_node.datasets.findings import Findings
from neurofed_node.inputs.connectomes import MappedConnectomes
from neurofed_node.matching.study import Array, Layer, Study, Tail
from neurofed_node.outputs import Floats
from neurofed_node.training.learner import build_learner
from neurofed_node.training.ridge import Ridge


def own_card(source: Model, dataset: Dataset, maps: Sequence[StrPath], label: Label) -> ModelCard:
    """That of a ridge model on the study's own features: its voxels, or its edges in the atlas that it has."""
    wanted, scans = source.card.plan.input, source.scans_in(dataset, maps)
    if isinstance(wanted, Connectomes):
        atlases = {atlas_of(cast(Sequence[Path], paths)[0]) for paths in scans.found.values.values()}
        wanted = wanted.model_copy(update={"maps": ()})
        if len(atlases) == 1:  # and otherwise the source's atlas is the one that all can be brought to
            wanted = Connectomes(modality="connectome", atlas=atlases.pop(), kind=wanted.kind)
            scans = MappedConnectomes(dataset, wanted, [])
    plan = parse_plan({"name": label.name, "input": wanted, "label": label.name, "model": "ridge"})
    facts = {"run": "match", "synthetic": dataset.is_synthetic or source.card.synthetic, "trained_at": []}
    return ModelCard.model_validate(
        facts | {"plan": plan, "preprocessing": scans.prepared, "label_mean": 0, "label_sd": 1}
    )


def output_names(sources: Sequence[Model]) -> list[str]:
    return [
        f"{label.name}{f': {name}' * bool(name)}{f' ({source.card.plan.name})' * (len(sources) > 1)}"
        for source in sources
        for label in source.card.plan.labels
        for name in label.class_names or [""]
    ]


def _through_source(
    source: Model, dataset: Dataset, maps: Iterable[StrPath], store: Path
) -> tuple[Findings[Floats], list[Layer]]:
    """Each scan's outputs, followed by what enters the network's last layers; and those layers."""
    learner = source.learner()
    if not (isinstance(learner, Ridge) or source.card.plan.harmonise):
        from neurofed_node.training.predictor import Predictor
        from neurofed_node.training.tail import outputs_and_tail_inputs, tail_of

        if isinstance(learner, Predictor) and (tail := tail_of(learner)):
            scans = source.scans_in(dataset, maps)
            return rows_of(dataset.root, scans, partial(outputs_and_tail_inputs, learner, tail[0]), store), tail[1]
    return source.outputs(dataset, maps, store=store), []


def view(
    sources: Sequence[Model], own: ModelCard, dataset: Dataset, maps: Sequence[StrPath]
) -> tuple[Findings[int], Study]:
    """Each usable scan's row in the study."""
    ridge = cast(Ridge, build_learner(own.plan, own.preprocessing))
    with tempfile.TemporaryDirectory(prefix="neurofed-") as store:  # so that raw scans are preprocessed once for all
        seen = [_through_source(source, dataset, maps, Path(store)) for source in sources]
        scans = Model(ridge.weights(), own, Path()).scans_in(dataset, [*sources[0].map_files, *maps])
        features = rows_of(dataset.root, scans, cast(Callable[[list[Path]], Floats], ridge.features), Path(store))
    readings = [features, *(found for found, _ in seen)]
    usable: list[Scan] = [scan for scan in features.values if all(scan in found.values for found in readings)]
    rows = Findings({scan: row for row, scan in enumerate(usable)}, notes=features.notes)
    rows.skipped = {scan: why for found in readings for scan, why in found.skipped.items()}
    if not usable:
        rows.log()
        raise NeuroFedError(f"None of the scans in {dataset.root} can be used. The warnings above say why.")
    outputs: list[Array] = []
    spans, tails = list[range](), []
    for source, (found, layers) in zip(sources, seen, strict=True):
        table, width = (
            np.stack([found.values[scan] for scan in usable]),
            sum(one.outputs for one in source.card.plan.labels),
        )
        spans.append(range(start := sum(map(len, spans)), start + width))
        outputs.append(table[:, :width])
        tails += [Tail(table[:, width:], layers, spans[-1])] * bool(layers)
    return rows, Study(np.hstack(outputs), np.stack([features.values[scan] for scan in usable]), spans, tails)
