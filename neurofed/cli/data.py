"""Commands that prepare and inspect a site's data. They need no coordinator."""

import sys
from pathlib import Path
from typing import Annotated

import typer

import neurofed
from neurofed import defaults
from neurofed.cli import options
from neurofed.cli.check_output import print_check
from neurofed.cli.output import print_json, show_log
from neurofed_common.errors import NeuroFedError

Bids = Annotated[Path, typer.Argument(help="A BIDS folder. It is only read.")]


def check(
    data: Bids,
    label: Annotated[
        str,
        typer.Option(
            "--label", "--labels", metavar="NAME[=COLUMN],...", help="The columns, as a node would offer them."
        ),
    ] = "",
    plan: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A plan, for its input, classes and conditions.")
    ] = None,
    select: options.Select = "",
    state: Annotated[Path | None, typer.Option(metavar="DIR", help="A node's state folder, for its own split.")] = None,
    thorough: Annotated[bool, typer.Option("--thorough", help="Read every voxel, however large the dataset.")] = False,
    min_subjects: options.MinSubjects = defaults.MIN_SUBJECTS,
    missing_values: options.MissingValues = "",
    real_values: options.RealValues = "",
    as_json: options.Json = False,
) -> None:
    """Show who a node would use, who it would skip and why, and what would leave the site."""
    show_log()
    codes = options.codes(missing_values, real_values)
    found = neurofed.check(
        data, label=label, plan=plan, select=select, state=state, thorough=thorough, min_subjects=min_subjects, **codes
    )
    (print_json if as_json else print_check)(found)
    for problem in found.problems:
        print(f"WARNING: {problem}", file=sys.stderr)
    if not found.scans:
        raise NeuroFedError("No scan can be used.")


def preprocess(
    data: Bids,
    out: Annotated[Path, typer.Argument(help="The folder for the derivative, which a node takes as it is.")],
    more_labels: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="")] = None,
    participant_label: Annotated[
        list[str] | None,
        typer.Option("--participant-label", "--participant_label", metavar="LABEL ...", help="Only these people."),
    ] = None,
    voxel_mm: Annotated[
        float | None, typer.Option(help="The grid's voxel size. The default, 1.4, also serves every coarser plan.")
    ] = None,
    shape: Annotated[str, typer.Option(metavar="X,Y,Z", help="The grid's shape. By default it spans 182 mm.")] = "",
    select: options.Select = "",
    workers: Annotated[int | None, typer.Option(min=1, help="Scans at once. By default, one for each core.")] = None,
) -> None:
    """Bring raw scans to MNI152, with quality control. It carries on where it stopped."""
    show_log()
    if more_labels and not participant_label:
        raise NeuroFedError(f"Cannot use {more_labels[0]}. Give one folder to read, and one to write.")
    sides = options.numbers(shape, "--shape")
    done = neurofed.preprocess(
        data,
        out,
        participant_label=" ".join([*(participant_label or ()), *(more_labels or ())]),
        voxel_mm=voxel_mm,
        shape=(tuple(sides * 3 if len(sides) == 1 else sides) or None),  # type: ignore[arg-type]
        select=select,
        workers=workers,
    )
    print(f"Scans passed: {done.scans}. Left out: {len(done.excluded)}. Fingerprint: {done.fingerprint}")
    print(f"Look through the contact sheet: {done.contact_sheet}")
