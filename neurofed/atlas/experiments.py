"""The experiment of FLECHA (Liang et al. 2024), over a real local federation.

People are dealt into sites with one atlas each. Each site in turn is the test site, and its atlas the target.
"""

import logging
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import numpy as np

from neurofed import defaults
from neurofed.atlas.deals import LABEL_COLUMN, Person, deal, gather, write_folder
from neurofed.atlas.outcome import FILES, Outcome, Trial, write_outcome
from neurofed.defaults import StrPath
from neurofed.local_federation import LocalFederation
from neurofed.progress import counting
from neurofed.results import Tested
from neurofed.run_folder import require_free
from neurofed.submission import Submission
from neurofed_common.errors import NeuroFedError
from neurofed_common.plan import Plan, parse_plan
from neurofed_node import machine
from neurofed_node.connectomes import fitting, transport
from neurofed_node.datasets.dataset import Dataset
from neurofed_node.prediction_table import Cell
from neurofed_node.settings import SiteSettings, parse_labels

log = logging.getLogger(__name__)

_REFERENCE_SIZE = 100


@dataclass(frozen=True)
class _Design:
    plan: Plan  # to which each trial adds its target and its deal
    people: list[Person]
    atlases: list[str]
    deals: list[dict[str, str]]
    folder: Path
    synthetic: bool

    def nodes(self, within: Path, state: Path, ceiling: bool) -> dict[str, SiteSettings]:
        """A site holds everyone who has its atlas. A column for each deal says who is there in it."""
        nodes, names = {}, self.plan.labels[0].class_names
        for atlas in self.atlases:
            people = [person for person in self.people if atlas in person.files]
            columns: dict[str, Sequence[Cell]] = {
                f"deal{n}": [sites[p.name] for p in people] for n, sites in enumerate(self.deals)
            }
            here = {
                name: ["here" if site == atlas else "elsewhere" for site in sites] for name, sites in columns.items()
            }
            labels: list[Cell] = [names[int(p.label or 0)] if names else repr(p.label) for p in people]
            data = write_folder(
                within / atlas,
                people,
                self.atlases if ceiling else [atlas],
                {LABEL_COLUMN: labels, **here},
                self.synthetic,
            )
            nodes[atlas] = SiteSettings(
                data=data.root,
                state=state / atlas,
                labels=parse_labels([LABEL_COLUMN, *here], real_values={person.label or 0 for person in people}),
                min_subjects=defaults.MIN_SUBJECTS,
                split_seed=0,
                lazy_torch=self.plan.model == "ridge",
                in_series=True,
                threads=max(1, machine.cores() // len(self.atlases)),
                log_format="json",
            )
        return nodes

    def trials(self, targets: Sequence[str], ceiling: bool) -> Iterator[list[Trial]]:
        """At the `ceiling`, the same people at the same sites all have the target atlas."""
        with LocalFederation(max(1, machine.cores() // len(self.atlases))) as federation:
            federation.open(self.nodes(self.folder / f"sites-{ceiling}", federation.folder / "nodes", ceiling))
            for target in targets:
                maps = [] if ceiling else [str(self.folder / f"{a}-{target}.map") for a in self.atlases if a != target]
                for number in range(len(self.deals)):
                    plan = parse_plan(
                        self.plan.model_dump()
                        | {"input": self.plan.input.model_dump() | {"atlas": target, "maps": maps}, "seed": number}
                        | {
                            "where": {f"deal{number}": "here"},
                            "test_sites": target,
                            "compare": [] if ceiling else "single",
                        }
                    )
                    result = federation.run(Submission.of(plan), progress=False)
                    models: dict[str, Tested] = {"ceiling" if ceiling else "federated": result.sites[target]}
                    models |= {name: model.sites[target] for name, model in result.comparisons.items()}
                    yield [Trial.of(target, number, name, tested.test) for name, tested in models.items()]


def _reference(people: list[Person], atlases: Sequence[str], size: int) -> list[Person]:
    complete = [person for person in people if person.files.keys() >= set(atlases)]
    if len(complete) < min(size, 10):
        raise NeuroFedError(f"Too few people have all of {', '.join(atlases)}. Give --reference, or fewer --atlases.")
    return [complete[index] for index in sorted(np.random.default_rng(0).permutation(len(complete))[:size])]


def _names(given: str | Iterable[str]) -> list[str]:
    return [name.casefold() for name in (given.replace(",", " ").split() if isinstance(given, str) else given)]


def experiment(
    data: StrPath | Iterable[StrPath],
    *,
    label: str,
    out: StrPath,
    reference: StrPath | None = None,
    reference_size: int = _REFERENCE_SIZE,
    classes: str | Iterable[str] = (),
    atlases: str | Iterable[str] = (),
    targets: str | Iterable[str] = (),
    deals: int = 100,
    model: Literal["ridge", "mlp"] = "ridge",
    method: Literal["regression", "transport"] = "regression",
    features: Literal["log", "correlation"] = "log",
    ceiling: bool = False,
    missing_values: Iterable[float] = (),
    real_values: Iterable[float] = (),
    overwrite: bool = False,
    progress: bool = True,
) -> Outcome:
    """Federated against each site alone, over repeated deals. A person goes only to a site whose atlas they have.

    The maps are fitted on `reference`, or else on `reference_size` people, who then take part in no deal.
    """
    require_free(Path(out), overwrite, names=FILES)
    (source,) = parse_labels([label], missing_values, real_values)
    keys: dict[str, Any] = {"name": source.name, "label": LABEL_COLUMN, "model": model}
    if method == "transport":  # as published, with no regard to a map's quality
        keys["training"] = {"weighting": "equal"}
    if classes := [name.strip() for name in (classes.split(",") if isinstance(classes, str) else classes) if name]:
        keys["classes"] = classes
    plan = parse_plan(
        keys | {"input": {"modality": "connectome", "atlas": "any", "features": features}}, "The experiment"
    )
    datasets = [Dataset(Path(root)) for root in ([data] if isinstance(data, str | PathLike) else data)]
    reader = SiteSettings(data=Path(), state=Path(), labels=(source,), min_subjects=defaults.MIN_SUBJECTS)
    people = gather(datasets, reader, plan.labels[0]._replace(name=source.name))
    present = sorted({atlas for person in people for atlas in person.files})
    chosen = _names(atlases) or present
    tested = _names(targets) or chosen
    if len(chosen) < 3 or not set(tested) <= set(chosen) <= set(present):
        raise NeuroFedError(
            f"The experiment needs three or more of the data's atlases, which are: {', '.join(present)}."
        )
    synthetic = any(dataset.is_synthetic for dataset in datasets)

    with tempfile.TemporaryDirectory(prefix="neurofed-") as folder:
        if reference:
            paired = Dataset(Path(reference))
        else:
            paired = write_folder(
                Path(folder, "reference"), _reference(people, chosen, reference_size), chosen, {}, synthetic
            )
        people = [person for person in people if person.name not in paired.people and person.label is not None]
        if ceiling and not all(person.files.keys() >= set(tested) for person in people):
            raise NeuroFedError("--ceiling needs everyone to have the target atlas too.")
        maps = []
        for first, second in ((first, second) for second in tested for first in chosen if first != second):
            log.info("Fitting the map from %s to %s.", first, second)
            fitted = fitting.fit_map(
                fitting.Reference.read(paired, (first, second)),
                first,
                second,
                method,
                transport.EPSILON,
                transport.RANK,
            )
            fitted.save(Path(folder, f"{first}-{second}.map"))
            maps.append(fitted.notes)
        design = _Design(
            plan, people, chosen, [deal(people, chosen, seed) for seed in range(deals)], Path(folder), synthetic
        )
        trials: list[Trial] = []
        with counting("Finished run", progress) as count:
            runs = (run for at_ceiling in {False, ceiling} for run in design.trials(tested, at_ceiling))
            for done, run in enumerate(runs, start=1):
                trials += run
                count(done, deals * len(tested) * (1 + ceiling))
    outcome = Outcome.of(
        trials,
        label=source.name,
        model=model,
        method=method,
        features=features,
        people=len(people),
        synthetic=synthetic,
    )
    write_outcome(Path(out), outcome, trials, maps)
    return outcome
