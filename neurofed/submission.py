"""A plan with the files that it names, ready to travel."""

import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from neurofed_common.errors import NeuroFedError
from neurofed_common.model_card import MODEL_FILE, ModelCard
from neurofed_common.plan import Plan
from neurofed_common.plan_parts import Connectomes
from neurofed_common.regions import MapNotes, read_map_file
from neurofed_common.transfer import file_parts
from neurofed_common.v1.control_pb2 import SubmitRunRequest
from neurofed_common.v1.run_pb2 import Origin
from neurofed_common.v1.task_pb2 import LabelScale
from neurofed_common.weights import ForeignFileError, Noted, load_weights

log = logging.getLogger(__name__)

INIT_FILE = "init.safetensors"


def _read_init(given: str, fetch: Callable[[str], Noted] | None) -> Noted:
    path = Path(given, MODEL_FILE) if Path(given).is_dir() else Path(given)
    if not path.is_file():
        if fetch and "/" not in given and not path.suffix:
            return fetch(given)
        raise NeuroFedError(f"The plan's `init` is {path}, and there is no such file. Give a run's folder, or weights.")
    if path.suffix == ".safetensors":
        with suppress(ForeignFileError):
            return load_weights(path)
    from neurofed.foreign_weights import read_foreign_weights  # importing torch takes seconds

    return Noted(read_foreign_weights(path), {})


def _origin(plan: Plan, init: Noted, card: ModelCard | None) -> Origin:
    same_labels = card and str(card.plan.labels).casefold() == str(plan.labels).casefold()
    origin = Origin(digest=init.tensors.digest, sites=card.trained_at if card else ())
    origin.regions.extend(card.preprocessing.regions if card else ())
    if plan.training.head == "keep" or (plan.training.head == "auto" and same_labels):
        origin.head.extend(card.scales if card else [LabelScale(factor=1)] * len(plan.label))
    if card and card.plan.model != plan.model:
        raise NeuroFedError(
            f"The plan's `init` is a {card.plan.model}, and its `model` is {plan.model}. Make them alike."
        )
    if seen := sorted(set(origin.sites) & set(plan.test_sites)):
        raise NeuroFedError(
            f'The plan\'s `init` was trained at "{seen[0]}", so that cannot be one of the `test_sites`.'
        )
    if card and card.plan.input.model_dump(exclude={"maps"}) != plan.input.model_dump(exclude={"maps"}):
        log.warning("The plan's `init` was trained on other `input`, so it may transfer badly.")
    return origin


def _read_maps(wanted: Connectomes) -> dict[str, Noted]:
    """By the name that each has in the run's folder."""
    maps: dict[str, Noted] = {}
    for path in wanted.maps:
        notes = MapNotes.of((file := read_map_file(Path(path))).notes, path)
        if notes.target.casefold() != wanted.atlas.casefold():
            source = notes.target if notes.source.casefold() == wanted.atlas.casefold() else notes.source
            raise NeuroFedError(
                f"{path} maps {notes.source} to {notes.target}, and the plan's atlas is {wanted.atlas}. It needs a map "
                f"to that: `neurofed atlas fit --source {source} --target {wanted.atlas}` makes one."
            )
        if (name := f"{notes.source}-to-{wanted.atlas}.map").casefold() in map(str.casefold, maps):
            raise NeuroFedError(f"The plan has two maps from {notes.source}. Keep one.")
        maps[name] = file
    return maps


class Submission(NamedTuple):
    plan: Plan  # which names its files as the run's folder will
    files: list[Noted]
    origin: Origin | None = None
    split_seed: int | None = None  # of a local federation; until one is chosen, that of the `init`

    @classmethod
    def of(cls, plan: Plan, fetch: Callable[[str], Noted] | None = None) -> Self:
        """`fetch` gets a model from the coordinator, by its run's id or name."""
        maps = _read_maps(plan.input) if isinstance(plan.input, Connectomes) else {}
        named = plan.with_files(dict(zip(plan.files, [*maps, INIT_FILE], strict=False)).__getitem__)
        if not plan.init:
            return cls(named, [*maps.values()])
        init = _read_init(plan.init, fetch)
        card = ModelCard.from_notes(init.notes, plan.init) if "plan" in init.notes else None
        return cls(named, [*maps.values(), init], _origin(plan, init, card), card.split_seed if card else None)

    def requests(self) -> Iterator[SubmitRunRequest]:
        yield SubmitRunRequest(plan=self.plan.model_dump_json(), origin=self.origin, split_seed=self.split_seed)
        yield from (SubmitRunRequest(file=part) for part in file_parts(self.files))
