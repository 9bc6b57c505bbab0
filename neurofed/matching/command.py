"""`neurofed match`: adapting source models to a small study's label, offline."""

from collections.abc import Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from matplotlib.figure import Figure
from pydantic import BaseModel
from threadpoolctl import threadpool_limits

from neurofed import statistics
from neurofed.defaults import StrPath
from neurofed.matching.matched import SOURCES, Matched
from neurofed.matching.views import output_names, own_card, view
from neurofed.model import Model
from neurofed.results import Chance, Ratio
from neurofed.results import Figure as Number
from neurofed.run_folder import require_free, write_files
from neurofed_common.errors import NeuroFedError
from neurofed_common.model_card import MODEL_FILE, ModelCard
from neurofed_common.plan_parts import Label
from neurofed_common.text import suggest
from neurofed_node.datasets.bids import parse_selection
from neurofed_node.datasets.dataset import Dataset
from neurofed_node.datasets.findings import Findings
from neurofed_node.datasets.labels import LabelTables
from neurofed_node.matching.choice import FOLDS, fit_methods, folds_of, pick, require_enough
from neurofed_node.matching.methods import METHODS, Labelled
from neurofed_node.matching.study import Array, Rows, Rule, Study
from neurofed_node.report.look import WIDTH, render, styled, svg
from neurofed_node.report.site_report import scatter
from neurofed_node.settings import LabelSource, parse_labels

_FILES = (MODEL_FILE, "result.json", "report.html", SOURCES)
_CONVINCING = 0.01  # and not 0.05, since the folds share people, which makes p too small
_MAX_SCANS = 5000  # whose kernels take 400 MB


class Labels(NamedTuple):
    """The scans that have one."""

    rows: Rows
    values: Array
    people: Rows


class Matchable(NamedTuple):
    """A study, seen through its sources."""

    sources: list[Model]
    card: ModelCard
    study: Study
    rows: Findings[int]
    tables: LabelTables

    @classmethod
    def of(
        cls, runs: Iterable[StrPath], dataset: Dataset, maps: Sequence[StrPath], columns: Sequence[LabelSource]
    ) -> Self:
        if not (sources := [Model.load(run) for run in runs]):
            raise NeuroFedError("There is no source. Give a run's folder.")
        scans = sources[0].scans_in(dataset, maps).found.values
        if len(scans) > _MAX_SCANS:
            raise NeuroFedError(f"{dataset.root} has over {_MAX_SCANS:,} scans, which is no small study. Train on it.")
        tables = LabelTables(dataset.label_root, scans)
        for column in columns:  # before any scan is read
            known = tables.read(column, scans).values
            require_enough(np.array([*known.values()]), np.array([scan.person for scan in known]), column.name)
        card = own_card(sources[0], dataset, maps, Label(columns[0].name))
        rows, study = view(sources, card, dataset, maps)
        rows.log()
        return cls(sources, card, study, rows, tables)

    def labels(self, column: LabelSource) -> Labels:
        known = self.tables.read(column, self.rows.values).values
        people = np.unique([scan.person for scan in known], return_inverse=True)[1]
        require_enough(values := np.array([*known.values()]), people, column.name)
        return Labels(np.array([self.rows.values[scan] for scan in known]), values, people)


class Trust(BaseModel):
    """From people who were left out of the whole procedure, the choice of method included."""

    mae: Number
    baseline_mae: Number  # of guessing the others' mean
    cod: Ratio
    pearson_r: Ratio | None
    r_interval: tuple[Ratio, Ratio] | None
    p: Chance | None  # of r
    verdict: str


class Leaning(BaseModel):
    output: str
    r: Ratio  # with the label
    share: Ratio  # of the spread of the prediction's parts


class MatchResult(BaseModel):
    format: int = 1
    label: str
    synthetic: bool
    people: int
    scans: int
    method: str
    methods: dict[str, Ratio]  # each one's cross-validated coefficient of determination
    trust: Trust
    leans_on: list[Leaning]
    own_share: Ratio  # that of the study's own features


def _nested(study: Study, labels: Labels, names: Sequence[str]) -> tuple[Array, Array]:
    """Each scan's prediction and baseline, from the other folds."""
    (rows, values, people), folds = labels, folds_of(labels.people, seed=1)
    predicted, baseline = np.zeros((2, len(rows)))
    for fold in range(FOLDS):
        rest = folds != fold
        fitted = fit_methods(study, rows[rest], values[rest], people[rest], names)
        predicted[~rest], baseline[~rest] = (
            fitted[pick(fitted)].rule.predict(study, rows[~rest])[:, 0],
            values[rest].mean(),
        )
    return predicted, baseline


def _trust(labels: Labels, predicted: Array, baseline: Array) -> Trust:
    errors, baseline_errors = predicted - labels.values, baseline - labels.values
    people, cod = labels.people.max() + 1, 1 - np.square(errors).sum() / np.square(baseline_errors).sum()
    # Each fold's own mean is taken out: with it, a model that knows nothing would correlate negatively.
    (variance, covariance), (_, other) = np.cov(predicted - baseline, labels.values)
    r, reach = statistics.correlation(covariance, variance, other), 1.96 / np.sqrt(people - 3)
    p = statistics.p_of_r(r, people)
    if cod > 0 and (r or 0) > 0 and p is not None and p < _CONVINCING:
        verdict = "It beats guessing the mean, in people that it did not see."
    elif cod > 0:
        verdict = "It may beat guessing the mean, but these people are too few to show it. Do not rely on it yet."
    else:
        verdict = "It does no better than guessing the mean. Do not use it."
    return Trust(
        mae=np.abs(errors).mean(),
        baseline_mae=np.abs(baseline_errors).mean(),
        cod=cod,
        pearson_r=r,
        r_interval=None
        if r is None
        else tuple(np.tanh(np.arctanh(np.clip(r, -0.9999, 0.9999)) + np.array([-reach, reach]))),
        p=p,
        verdict=verdict,
    )


def _leanings(seen: Matchable, labels: Labels, rule: Rule) -> tuple[list[Leaning], float]:
    given, spreads = Labelled(seen.study, labels.rows, labels.values, 0), np.zeros(seen.study.outputs.shape[1])
    borrowed = rule.from_sources(seen.study, labels.rows)
    if rule.tail is not None:
        spreads[np.abs(given.correlations).argmax()] = 1
    elif len(rule.outputs):
        spreads[rule.outputs] = np.abs(rule.output_weights[:, 0]) * given.outputs[:, rule.outputs].std(0)
    own = float((rule.predict(seen.study, labels.rows) - borrowed).std())
    if len(rule.people) and not rule.correlates:  # without each person's own weight, which a new one would not have
        gram, scale = given.centred_gram
        own = float(((gram - np.diag(gram.diagonal())) @ rule.people_weights).std()) * scale
    own_share = own / ((own + float(borrowed.std())) or 1)
    shares, names = (1 - own_share) * spreads / (spreads.sum() or 1), output_names(seen.sources)
    return [
        Leaning(output=names[i], r=given.correlations[i], share=shares[i])
        for i in np.argsort(-shares)
        if shares[i] > 0.0005
    ], own_share


@styled
def _scatter(label: Label, values: Array, predicted: Array) -> str:
    figure = Figure(figsize=(WIDTH, 3.9))
    left, right = figure.subplots(1, 2)
    scatter(left, right, label, values, predicted)
    return svg(figure)


def match(
    run: StrPath | Iterable[StrPath],
    data: StrPath,
    *,
    label: str,
    out: StrPath,
    method: str = "auto",
    maps: Iterable[StrPath] = (),
    select: str = "",
    missing_values: Iterable[float] = (),
    real_values: Iterable[float] = (),
    overwrite: bool = False,
) -> MatchResult:
    """Adapt one or several runs to a numeric label of the study in `data`, and write a model that `predict` takes.

    `maps` lead from the study's atlas to a source's, where that was not trained in the study's own.
    """
    if method not in (known := ("auto", *METHODS)):
        raise NeuroFedError(f'There is no method "{method}". {suggest(method, known)}')
    require_free(Path(out), overwrite, names=_FILES)
    runs, maps = [run] if isinstance(run, str | PathLike) else list(run), list(maps)
    if Path(out).resolve() in (Path(source).resolve() for source in runs):
        raise NeuroFedError(f"{out} is a source, whose model would be lost. Give another --out.")
    (column,) = parse_labels([label], missing_values, real_values)
    seen = Matchable.of(runs, Dataset(Path(data), parse_selection(select)), maps, [column])
    labels, names = seen.labels(column), [*METHODS] if method == "auto" else [method]
    with threadpool_limits(1):  # the matrices are small
        fitted = fit_methods(seen.study, *labels, names)
        predicted, baseline = _nested(seen.study, labels, names)
    rule, mean, spread = fitted[pick(fitted)].rule, float(labels.values.mean()), float(labels.values.std())
    leanings, own_share = _leanings(seen, labels, rule)
    result = MatchResult(
        label=column.name,
        synthetic=seen.card.synthetic,
        people=labels.people.max() + 1,
        scans=len(labels.rows),
        method=pick(fitted),
        methods={name: 1 - one.errors.mean() / spread**2 for name, one in fitted.items()},
        trust=_trust(labels, predicted, baseline),
        leans_on=leanings,
        own_share=own_share,
    )
    drawing = _scatter(Label(column.name), labels.values, predicted)
    page = render(
        __package__, "match.html", synthetic=result.synthetic, result=result, drawing=drawing, sources=seen.sources
    )
    write_files(Path(out), {"result.json": result.model_dump_json(indent=2) + "\n", "report.html": page})
    card = seen.card.model_copy(update={"label_mean": mean, "label_sd": spread})
    Matched(rule.scaled(1 / spread, -mean / spread).detached(seen.study), card, seen.sources, maps).save(Path(out))
    return result
