"""Commands for meta-matching."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import neurofed
from neurofed.cli import options
from neurofed.cli.output import print_table, show_log
from neurofed_common.phrasing import SYNTHETIC_NOTICE, chance, figure, ratio

if TYPE_CHECKING:
    from neurofed.matching.sweeps import SweepResult

Runs = Annotated[list[Path], typer.Argument(help="The folders of one or more source runs.")]
Study = Annotated[Path, typer.Argument(help="The small study's BIDS folder.")]
Labels = Annotated[str, typer.Option(metavar="COLUMN,...", help="The study's numeric labels.")]
Draws = Annotated[int, typer.Option(min=2, max=1000, help="How many times to draw each number of people.")]
_METHODS = "auto, combined, basic, fine-tuning, stacking, multilayer, kernel-ridge, ridge, elastic-net or svr."


def _finish(synthetic: bool, out: Path) -> None:
    print(*[SYNTHETIC_NOTICE] * synthetic, f"Report: {out / 'report.html'}", sep="\n")


def match(
    runs: Runs,
    data: Study,
    label: Annotated[str, typer.Option(metavar="COLUMN", help="The number to predict.")],
    out: options.Out,
    method: Annotated[str, typer.Option(help=_METHODS)] = "auto",
    maps: options.Maps = None,
    select: options.Select = "",
    missing_values: options.MissingValues = "",
    real_values: options.RealValues = "",
    overwrite: options.Overwrite = False,
) -> None:
    """Let a small study borrow from models of other labels, and write a model for its own."""
    show_log()
    codes = options.codes(missing_values, real_values)
    result = neurofed.match(
        runs, data, label=label, out=out, method=method, maps=maps or (), select=select, overwrite=overwrite, **codes
    )
    trust, leanings = result.trust, [f"{one.output} {one.share:.0%}" for one in result.leans_on[:5]]
    errors = f"{figure(trust.mae)} against {figure(trust.baseline_mae)}"
    print(f"Matched {result.label} on {result.people} people, by {result.method}.")
    print(f"It leans on: {', '.join([*leanings, f'its own scans {result.own_share:.0%}'])}.")
    print(f"Cross-validated: r = {ratio(trust.pearson_r)}, and MAE {errors} for the mean.")
    print(trust.verdict)
    _finish(result.synthetic, out)


def _print_sweeps(result: "SweepResult", out: Path) -> None:
    rows = [
        (
            *(cell.label, cell.direction, str(cell.k), f"{ratio(cell.r[cell.best_classical])} ({cell.best_classical})"),
            *(text for name in ("stacking", "default") for text in (ratio(cell.r[name]), chance(cell.p[name]))),
            "null" * cell.null,
        )
        for cell in result.cells
    ]
    print_table(("LABEL", "DIRECTION", "K", "BEST CLASSICAL R", "STACKING", "P", "DEFAULT", "P", ""), *rows)
    _finish(result.synthetic, out)


def match_sweep(
    runs: Runs,
    data: Study,
    label: Labels,
    out: options.Out,
    draws: Draws = 100,
    maps: options.Maps = None,
    select: options.Select = "",
    missing_values: options.MissingValues = "",
    real_values: options.RealValues = "",
    overwrite: options.Overwrite = False,
) -> None:
    """Show how well some runs would serve 10 to 200 labelled people, beside classical methods."""
    show_log()
    codes = options.codes(missing_values, real_values)
    _print_sweeps(
        neurofed.match_sweep(
            runs, data, label=label, out=out, draws=draws, maps=maps or (), select=select, overwrite=overwrite, **codes
        ),
        out,
    )


def match_experiment(
    out: options.Out,
    source: Annotated[Path | None, typer.Argument(help="A large cohort, in both atlases.")] = None,
    study: Annotated[Path | None, typer.Argument(help="Other people, in both atlases.")] = None,
    reference: Annotated[
        Path | None, typer.Option(metavar="BIDS", help="People with both atlases, for the maps.")
    ] = None,
    atlases: Annotated[str, typer.Option(metavar="A,B", help="The two atlases.")] = "",
    source_labels: Annotated[str, typer.Option(metavar="COLUMN,...", help="What the source models learn.")] = "",
    label: Labels = "",
    synthetic: Annotated[
        int | None, typer.Option(min=50, metavar="N", help="Generate N source people, and all the rest.")
    ] = None,
    draws: Draws = 100,
    missing_values: options.MissingValues = "",
    real_values: options.RealValues = "",
    overwrite: options.Overwrite = False,
) -> None:
    """Train source models and sweep, from the coarser atlas to the finer and back."""
    show_log()
    result = neurofed.match_experiment(
        source,
        study,
        out=out,
        reference=reference,
        atlases=atlases,
        source_labels=source_labels,
        label=label,
        synthetic=synthetic,
        draws=draws,
        overwrite=overwrite,
        **options.codes(missing_values, real_values),
    )
    _print_sweeps(result, out)
