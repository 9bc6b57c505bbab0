"""The meta-matching experiment across atlases, from training the source models to the figure."""

import logging
import tempfile
from collections.abc import Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from neurofed.atlas.maps import fit
from neurofed.defaults import StrPath
from neurofed.local_federation import local
from neurofed.matching.command import Matchable
from neurofed.matching.sweeps import FILES, SweepResult, run_sweeps, write_sweeps
from neurofed.run_folder import require_free
from neurofed.synthetic.connectomes import PHENOTYPES, SyntheticPeople
from neurofed_common.errors import NeuroFedError
from neurofed_node.connectomes.files import ConnectomeFiles
from neurofed_node.datasets.bids import Scan, parse_selection
from neurofed_node.datasets.dataset import Dataset
from neurofed_node.datasets.labels import LabelTables
from neurofed_node.datasets.selection import spelt_classes
from neurofed_node.matching.sweep import Trial
from neurofed_node.settings import parse_labels

log = logging.getLogger(__name__)

_SYNTHETIC_ATLASES = {"ica21": 21, "ica55": 55}
_SYNTHETIC_STUDY, _SYNTHETIC_REFERENCE = 600, 100
# At one site, one round of ridge is the exact fit.
_SOURCE_MODELS: dict[str, dict[str, Any]] = {
    "ridge": {"rounds": 1},
    "mlp": {"rounds": 40, "training": {"steps": 25, "learning_rate": 0.003}},
}


def match_sweep(
    run: StrPath | Iterable[StrPath],
    data: StrPath,
    *,
    label: str | Iterable[str],
    out: StrPath,
    draws: int = 100,
    maps: Iterable[StrPath] = (),
    select: str = "",
    missing_values: Iterable[float] = (),
    real_values: Iterable[float] = (),
    overwrite: bool = False,
    progress: bool = True,
) -> SweepResult:
    """How well these runs would serve a study of 10 to 200 labelled people, beside the classical methods."""
    require_free(Path(out), overwrite, names=FILES)
    columns, runs = parse_labels(label, missing_values, real_values), [run] if isinstance(run, str | PathLike) else run
    seen = Matchable.of(runs, Dataset(Path(data), parse_selection(select)), list(maps), columns)
    trials = run_sweeps(seen, columns, f"from {seen.sources[0].card.plan.name}", draws, progress)
    return write_sweeps(Path(out), trials, draws, seen.card.synthetic)


def _generated(folder: Path, size: int) -> tuple[Path, Path, Path]:
    log.info("Generating %d synthetic source people, a study and a reference cohort.", size)
    people, first = SyntheticPeople(), _SYNTHETIC_REFERENCE + _SYNTHETIC_STUDY
    numbers = {
        "source": range(first, first + size),
        "study": range(_SYNTHETIC_REFERENCE, first),
        "reference": range(_SYNTHETIC_REFERENCE),
    }
    source, study, reference = (people.write(folder / name, part, _SYNTHETIC_ATLASES) for name, part in numbers.items())
    return source, study, reference


def _only(atlas: str, root: Path) -> str:
    """The selection that hides a dataset's other atlases."""
    if not (found := ConnectomeFiles(Dataset(root)).by_atlas.get(atlas.casefold())):
        raise NeuroFedError(f"{root} has no connectomes in {atlas}.")
    return next(part for part in next(iter(found.values()))[0].name.split("_") if part.startswith(("atlas-", "seg-")))


def match_experiment(
    source: StrPath | None = None,
    study: StrPath | None = None,
    *,
    out: StrPath,
    reference: StrPath | None = None,
    atlases: str | Sequence[str] = (),
    source_labels: str | Iterable[str] = (),
    label: str | Iterable[str] = (),
    synthetic: int | None = None,
    draws: int = 100,
    missing_values: Iterable[float] = (),
    real_values: Iterable[float] = (),
    overwrite: bool = False,
    progress: bool = True,
) -> SweepResult:
    """In each direction between two atlases: map the source cohort to the study's, train on it, and sweep.

    With `synthetic`, that many source people are generated, with a study and a reference cohort.
    """
    require_free(Path(out), overwrite, names=FILES)
    atlases = atlases.replace(",", " ").split() if isinstance(atlases, str) else atlases
    codes: dict[str, Any] = {"missing_values": tuple(missing_values), "real_values": tuple(real_values)}
    with tempfile.TemporaryDirectory(prefix="neurofed-") as name:
        folder, trials = Path(name), dict[tuple[str, str], Sequence[Trial]]()
        if synthetic and not (source or study):
            (source, study, reference), atlases = _generated(folder, synthetic), list(_SYNTHETIC_ATLASES)
            source_labels, label = [f"p{number + 1:02}" for number in range(PHENOTYPES)], "age"
        if not (source and study and reference and len(atlases) == 2 and source_labels and label):
            raise NeuroFedError(
                "Give SOURCE, STUDY, --reference, two --atlases, --source-labels and --label. Or only --synthetic."
            )
        learnt, wanted = parse_labels(source_labels, **codes), parse_labels(label, **codes)
        if shared := {one.name.casefold() for one in learnt} & {one.name.casefold() for one in wanted}:
            raise NeuroFedError(f'"{min(shared)}" is among the source\'s labels, so matching it would be no test.')
        cohort = Dataset(Path(source))
        if shared := set(Dataset(Path(study)).people) & {*cohort.people, *Dataset(Path(reference)).people}:
            raise NeuroFedError(
                f"{min(shared)} is in the study, and in the source or the reference too. Keep them apart."
            )
        classes = spelt_classes(LabelTables(cohort.label_root, [Scan(person) for person in cohort.people]), learnt)
        for first, second in (atlases, atlases[::-1]):
            log.info("Training the source models, from %s to %s.", first, second)
            fit(reference, source=first, target=second, out=(mapping := folder / f"{first}.map"))
            plan = {"input": {"modality": "connectome", "atlas": second, "maps": str(mapping)}, "classes": classes}
            how: dict[str, Any] = {
                "labels": [f"{one.name}={one.column}" for one in learnt],
                "select": _only(first, cohort.root),
                "cache": folder,
            }
            runs = [folder / f"{first}-{model}" for model in _SOURCE_MODELS]
            for run, (model, keys) in zip(runs, _SOURCE_MODELS.items(), strict=True):
                recipe = plan | keys | {"name": model, "model": model, "label": [one.name for one in learnt]}
                local(recipe, {"source": source}, out=run, progress=False, **how, **codes)
            seen = Matchable.of(runs, Dataset(Path(study), parse_selection(_only(second, Path(study)))), [], wanted)
            trials |= run_sweeps(seen, wanted, f"{first} → {second}", draws, progress)
    return write_sweeps(Path(out), trials, draws, seen.card.synthetic)
