"""A matched model at rest: its rule, with its source models beside it."""

import shutil
from collections.abc import Iterable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from neurofed.defaults import StrPath
from neurofed.matching.views import view
from neurofed.model import Model
from neurofed_common.errors import require_format
from neurofed_common.model_card import MODEL_FILE, ModelCard
from neurofed_common.tensors import Tensors
from neurofed_common.weights import load_weights, save_weights
from neurofed_node.datasets.dataset import Dataset
from neurofed_node.datasets.findings import Findings
from neurofed_node.matching.study import Rule
from neurofed_node.outputs import Floats

FORMAT = 1
SOURCES = "sources"
_KEY = "matched"


class Matched(NamedTuple):
    rule: Rule  # to the label's standard scores
    card: ModelCard  # of the study's own features, and its label
    sources: Sequence[Model]
    maps: Sequence[StrPath]

    def save(self, folder: Path) -> None:
        rule = self.rule
        arrays = {
            field.name: value for field in fields(rule) if isinstance(value := getattr(rule, field.name), np.ndarray)
        }
        arrays |= {
            f"layer.{depth}.{part}": array
            for depth, layer in enumerate(rule.layers)
            for part, array in enumerate(layer)
        }
        notes = {"format": FORMAT, "correlates": rule.correlates, "tail": rule.tail, "layers": len(rule.layers)}
        draft = folder / f".{SOURCES}"  # a source may lie in the folder that it replaces
        shutil.rmtree(draft, ignore_errors=True)
        for index, source in enumerate(self.sources):
            (home := draft / str(index)).mkdir(parents=True)
            save_weights(home / MODEL_FILE, source.weights, source.card.notes)
            for path in source.map_files:
                shutil.copyfile(path, home / path.name)
        for index, given in enumerate(self.maps):
            shutil.copyfile(given, draft / f"{index}.map")
        shutil.rmtree(folder / SOURCES, ignore_errors=True)
        draft.rename(folder / SOURCES)
        filled = Tensors.pack({name: array for name, array in arrays.items() if array.size})
        save_weights(folder / MODEL_FILE, filled, self.card.notes | {_KEY: notes | {"sources": len(self.sources)}})

    @classmethod
    def load(cls, path: Path) -> Self | None:
        """None for an ordinary model."""
        tensors, notes = load_weights(path)
        if not (own := notes.get(_KEY)):
            return None
        require_format(path, own.get("format"), FORMAT)
        arrays, home = tensors.arrays(), path.parent / SOURCES
        layers = [(arrays.pop(f"layer.{depth}.0"), arrays.pop(f"layer.{depth}.1")) for depth in range(own["layers"])]
        rule = Rule(correlates=own["correlates"], tail=own["tail"], layers=layers, **arrays)
        sources = [Model.load(home / str(index)) for index in range(own["sources"])]
        return cls(rule, ModelCard.from_notes(notes, path), sources, sorted(home.glob("*.map")))

    def outputs(self, dataset: Dataset, maps: Iterable[StrPath] = ()) -> Findings[Floats]:
        rows, study = view(self.sources, self.card, dataset, [*self.maps, *maps])
        predicted = self.rule.predict(study, np.arange(len(rows.values)))
        return Findings(dict(zip(rows.values, predicted, strict=True)), rows.skipped, rows.notes)
