"""Commands that train a model and use it."""

from pathlib import Path
from typing import Annotated

import typer

import neurofed
from neurofed import defaults
from neurofed.cli import options
from neurofed.cli.output import print_json, print_result, print_table, show_log
from neurofed_common.errors import NeuroFedError

PlanFile = Annotated[Path, typer.Argument(help="The plan, a YAML file.")]
AnyRun = Annotated[str, typer.Argument(help="A run's id or name. By default, your newest.", show_default=False)]


def demo(
    out: options.Out = Path(defaults.DEMO_OUT),
    overwrite: options.Overwrite = False,
    sites_only: Annotated[bool, typer.Option("--sites-only", help="Only write the sites, to start nodes on.")] = False,
    connectomes: Annotated[
        bool, typer.Option("--connectomes", help="Use connectomes in three atlases, not scans.")
    ] = False,
) -> None:
    """Train brain age across three synthetic sites, and write a report."""
    show_log()
    if sites_only:
        print(*neurofed.demo_sites(out, connectomes=connectomes).values(), sep="\n")
    else:
        print_result(neurofed.demo(out, connectomes=connectomes, overwrite=overwrite), out)


def local(
    plan: PlanFile,
    site: Annotated[list[str], typer.Option(metavar="NAME=BIDS", help="A site and its folder. Give one for each.")],
    out: options.Out,
    compare: Annotated[
        str, typer.Option(metavar="KIND,...", help="Also train: pooled, single, demographics or fine-tuned.")
    ] = "",
    split_seed: Annotated[
        int | None,
        typer.Option(help="Draws each site's training, validation and test people. By default 0, or that of `init`."),
    ] = None,
    labels: Annotated[
        str | None,
        typer.Option(
            metavar="NAME[=COLUMN],...", help="Columns that have another name. Add age and sex for the cohort table."
        ),
    ] = None,
    min_subjects: options.MinSubjects = defaults.MIN_SUBJECTS,
    missing_values: options.MissingValues = "",
    real_values: options.RealValues = "",
    select: options.Select = "",
    cache: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Keeps preprocessed scans and the sites' own reports. By default, in ~/.cache."
        ),
    ] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Train a plan across folders on this machine, with a real coordinator and nodes."""
    show_log()
    sites: dict[str, Path] = {}
    for given in site:
        name, _, folder = given.partition("=")
        if not folder or name in sites:
            raise NeuroFedError(f"Cannot use --site {given}. Write each as NAME=FOLDER, with a name of its own.")
        sites[name] = Path(folder).expanduser()  # the shell leaves a ~ after = alone
    result = neurofed.local(
        plan,
        sites,
        out=out,
        split_seed=split_seed,
        labels=labels,
        min_subjects=min_subjects,
        compare=compare,
        select=select,
        cache=cache,
        overwrite=overwrite,
        **options.codes(missing_values, real_values),
    )
    print_result(result, out)


def predict(
    run: Annotated[Path, typer.Argument(help="A run's folder.")],
    data: Annotated[Path, typer.Argument(help="A BIDS folder.")],
    out: Annotated[Path, typer.Option(metavar="FILE.tsv", help="The table to write.")],
    select: options.Select = "",
    maps: options.Maps = None,
    site: Annotated[
        str | None, typer.Option(metavar="NAME", help="For a model with ComBat: the site that the scans are from.")
    ] = None,
) -> None:
    """Apply a run's model to every scan in a folder."""
    show_log()
    predictions = neurofed.predict(run, data, out=out, select=select, maps=maps or (), site=site)
    made = sum(row.prediction is not None for row in predictions)
    print(f"Wrote predictions for {made} of {len(predictions)} scans to {out}")


def run(
    plan: PlanFile,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="The folder for the model and the report.")] = None,
    detach: Annotated[bool, typer.Option("--detach", help="Print the run's id, and do not wait.")] = False,
    overwrite: options.Overwrite = False,
    state: options.OwnerState = None,
    login: options.Login = None,
) -> None:
    """Submit a plan, show its progress, and fetch the results. Ctrl-C leaves the run going."""
    if detach == bool(out):
        raise NeuroFedError("Give either --out DIR for the results, or --detach to fetch them later.")
    if out:
        print_result(neurofed.run(plan, out=out, overwrite=overwrite, state=state, login=login), out)
    else:
        print(neurofed.submit(plan, state=state, login=login))


def runs(as_json: options.Json = False, state: options.OwnerState = None, login: options.Login = None) -> None:
    """List the runs."""
    found = neurofed.runs(state=state, login=login)
    if as_json:
        print_json(found)
    else:
        rows = (
            (
                r.id,
                r.status,
                f"{r.rounds}/{r.planned_rounds}",
                r.submitter,
                f"{r.submitted_at.astimezone():%Y-%m-%d %H:%M}",
                r.name,
            )
            for r in found
        )
        print_table(("RUN", "STATUS", "ROUNDS", "BY", "SUBMITTED", "NAME"), *rows)


def watch(
    run: AnyRun = "",
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Fetch the results here at the end.")] = None,
    overwrite: options.Overwrite = False,
    state: options.OwnerState = None,
    login: options.Login = None,
) -> None:
    """Show a run's progress until it ends."""
    print_result(neurofed.watch(run, out=out, overwrite=overwrite, state=state, login=login), out)


def fetch(
    out: options.Out,
    run: AnyRun = "",
    overwrite: options.Overwrite = False,
    state: options.OwnerState = None,
    login: options.Login = None,
) -> None:
    """Get a run's best model so far, with its history and report."""
    print_result(neurofed.fetch(run, out=out, overwrite=overwrite, state=state, login=login), out)


def cancel(
    run: Annotated[str, typer.Argument(help="A run's id or name.")],
    state: options.OwnerState = None,
    login: options.Login = None,
) -> None:
    """Stop a run. Its best model so far can still be fetched."""
    print(f"Cancelled {neurofed.cancel(run, state=state, login=login).id}.")


def from_flightcase(
    plan: Annotated[Path, typer.Argument(help="FLightcase's FL_plan.json.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for plan.yaml, and each node's options.")],
    client: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="A client's settings. Give any number.")
    ] = None,
    server: Annotated[Path | None, typer.Option(metavar="FILE", help="The server's settings.")] = None,
    model: Annotated[
        str, typer.Option(help="What architecture.py builds: a model's name, or plugin:NAME.")
    ] = "densenet121",
    label: Annotated[
        str, typer.Option(help="The label's name across sites. By default, the first client's column.")
    ] = "",
) -> None:
    """Turn FLightcase's settings into a plan, and into options for each node."""
    show_log()
    print(
        "Wrote",
        *neurofed.from_flightcase(plan, out=out, clients=client or (), server=server, model=model, label=label),
        sep="\n  ",
    )
