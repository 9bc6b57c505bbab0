"""Commands for connectomes, and for maps between their atlases."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import neurofed
from neurofed.cli import options
from neurofed.cli.output import print_json, print_table, show_log
from neurofed_common.phrasing import SYNTHETIC_NOTICE, chance, figure

if TYPE_CHECKING:
    from neurofed.importing import Imported
    from neurofed_common.regions import MapNotes

Source = Annotated[str, typer.Option(metavar="ATLAS", help="The atlas to map from, as in the files' names.")]
Target = Annotated[str, typer.Option(metavar="ATLAS", help="The atlas to map to.")]
MapOut = Annotated[Path, typer.Option(metavar="MAP", help="The file to write.")]
MapFile = Annotated[Path, typer.Argument(metavar="MAP", help="An atlas map.")]
Rank = Annotated[
    int, typer.Option(min=0, help="For transport: map this many eigencomponents of a connectome, or with 0 all.")
]
Structural = Annotated[bool, typer.Option("--structural", help="The matrices hold streamline weights.")]
AtlasName = Annotated[str, typer.Option(metavar="NAME", help="The atlas's name, in letters and digits.")]


def _print_notes(notes: "MapNotes") -> None:
    print(f"{notes.source} ({len(notes.source_regions)} regions) to {notes.target} ({len(notes.target_regions)}).")
    print(f"Method: {notes.method}, {notes.origin}{f', {notes.people} people' * bool(notes.people)}.")
    if found := notes.quality:
        print(
            f"In {found.people} people that it was not fitted on, its edges have r = {found.edge_r} with the true ones,"
        )
        print(f"and r = {found.individual_r} with the group's mean taken out.")
    else:
        print("Its quality has not been measured.")


def fit(
    source: Source,
    target: Target,
    out: MapOut,
    data: Annotated[
        Path | None, typer.Option(metavar="BIDS", help="People with both atlases, who are in no site.")
    ] = None,
    method: Annotated[
        Literal["regression", "transport", "overlap"], typer.Option(help="How to make it.")
    ] = "regression",
    source_volume: Annotated[
        Path | None, typer.Option(metavar="NIFTI", help="For overlap: the source's labels.")
    ] = None,
    target_volume: Annotated[
        Path | None, typer.Option(metavar="NIFTI", help="For overlap: the target's labels.")
    ] = None,
    epsilon: Annotated[float, typer.Option(help="For transport: the entropy's weight.")] = 0.01,
    rank: Rank = 50,
    select: options.Select = "",
) -> None:
    """Make a map from one atlas to another."""
    show_log()
    volumes = (source_volume, target_volume) if source_volume and target_volume else None
    _print_notes(
        neurofed.atlas.fit(
            data,
            source=source,
            target=target,
            out=out,
            method=method,
            volumes=volumes,
            epsilon=epsilon,
            rank=rank,
            select=select,
        )
    )


def import_map(
    file: Annotated[Path, typer.Argument(help="FLECHA's .npz, or CAROT's CSV.")],
    source: Source,
    target: Target,
    out: MapOut,
    rank: Rank = 50,
) -> None:
    """Take in a published map."""
    _print_notes(neurofed.atlas.import_map(file, source=source, target=target, out=out, rank=rank))


def show(atlas_map: MapFile, as_json: options.Json = False) -> None:
    """Say where a map came from, and how good it is."""
    (print_json if as_json else _print_notes)(neurofed.atlas.show(atlas_map))


def apply(
    atlas_map: MapFile,
    connectome: Annotated[Path, typer.Argument(help="A table of time series, or a matrix.")],
    out: Annotated[Path, typer.Option(metavar="FILE.tsv", help="The matrix to write, under a header of regions.")],
    structural: Structural = False,
    fisher: Annotated[
        bool, typer.Option("--fisher", help="The matrix holds Fisher's z, though all of it is within ±1.")
    ] = False,
) -> None:
    """Bring one connectome to a map's target atlas."""
    neurofed.atlas.apply(atlas_map, connectome, out=out, structural=structural, fisher=fisher)


def experiment(
    data: Annotated[
        list[Path], typer.Argument(help="BIDS folders. A person can be dealt to any atlas that they have.")
    ],
    label: Annotated[str, typer.Option(metavar="COLUMN", help="What to predict.")],
    out: options.Out,
    reference: Annotated[
        Path | None, typer.Option(metavar="BIDS", help="People with every atlas, for the maps.")
    ] = None,
    reference_size: Annotated[int, typer.Option(min=10, help="Without --reference: how many to set aside.")] = 100,
    classes: Annotated[str, typer.Option(metavar="A,B", help="The label's classes, if it is not a number.")] = "",
    atlases: Annotated[str, typer.Option(metavar="A,B,...", help="The sites' atlases. By default, all.")] = "",
    targets: Annotated[
        str, typer.Option(metavar="A,...", help="Those that take a turn as the test site. By default, all.")
    ] = "",
    deals: Annotated[int, typer.Option(min=1, max=1000, help="How many times to deal.")] = 100,
    model: Annotated[Literal["ridge", "mlp"], typer.Option(help="The model.")] = "ridge",
    method: Annotated[Literal["regression", "transport"], typer.Option(help="How the maps are made.")] = "regression",
    features: Annotated[Literal["log", "correlation"], typer.Option(help="As in a plan.")] = "log",
    ceiling: Annotated[bool, typer.Option("--ceiling", help="Also train with everyone in the target atlas.")] = False,
    missing_values: options.MissingValues = "",
    real_values: options.RealValues = "",
    overwrite: options.Overwrite = False,
) -> None:
    """Compare federated training with each site alone, over many deals of people into sites."""
    show_log()
    outcome = neurofed.atlas.experiment(
        data,
        label=label,
        out=out,
        reference=reference,
        reference_size=reference_size,
        classes=classes,
        atlases=atlases,
        targets=targets,
        deals=deals,
        model=model,
        method=method,
        features=features,
        ceiling=ceiling,
        overwrite=overwrite,
        **options.codes(missing_values, real_values),
    )
    rows = [
        (target, name, *map(figure, compared.medians.values()), "" if name == "federated" else chance(compared.p))
        for target, models in outcome.targets.items()
        for name, compared in models.items()
    ]
    print_table(("TEST SITE", "MODEL", *map(str.upper, outcome.measures.values()), "P"), *rows)
    print(*[SYNTHETIC_NOTICE] * outcome.synthetic, f"Report: {out / 'report.html'}", sep="\n")


def _print_imported(done: "Imported", out: Path) -> None:
    print(f"{done.scans} scans are in {out}, and {len(done.excluded)} were left out.")


def import_connectomes(
    files: Annotated[list[Path], typer.Argument(help=".1D, CSV, .npy, .mat or CIFTI files, or folders of them.")],
    atlas: AtlasName,
    out: Annotated[Path, typer.Option(metavar="BIDS", help="The folder to write, or to add this atlas to.")],
    participants: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The labels. For a stack, in its order.")
    ] = None,
    id_column: Annotated[str, typer.Option(help="That table's column of IDs.")] = "participant_id",
    id_pattern: Annotated[
        str, typer.Option(metavar="REGEX", help="Finds the ID in a path. By default, its longest number.")
    ] = "",
    regions: Annotated[
        int | None, typer.Option(min=2, help="How many, where a table could be either way round.")
    ] = None,
    variable: Annotated[str, typer.Option(help="Which matrix of a .mat file.")] = "",
    structural: Structural = False,
    task: Annotated[str, typer.Option(help="The task's name.")] = "rest",
) -> None:
    """Bring time series or connectomes from another layout into BIDS."""
    show_log()
    done = neurofed.import_connectomes(
        files,
        atlas=atlas,
        out=out,
        participants=participants,
        id_column=id_column,
        id_pattern=id_pattern,
        regions=regions,
        variable=variable,
        structural=structural,
        task=task,
    )
    _print_imported(done, out)


def extract(
    data: Annotated[Path, typer.Argument(help="fMRIPrep's output.")],
    out: Annotated[Path, typer.Argument(help="The folder to write, or to add this atlas to.")],
    atlas: AtlasName,
    volume: Annotated[
        Path, typer.Option(metavar="NIFTI", help="The atlas in the scans' space: labels, or in 4D components.")
    ],
    denoise: Annotated[str, typer.Option(help="nilearn's strategy: simple, scrubbing or compcor. Or none.")] = "simple",
    select: options.Select = "",
) -> None:
    """Get regional time series from preprocessed BOLD."""
    show_log()
    _print_imported(neurofed.extract(data, out, atlas=atlas, volume=volume, denoise=denoise, select=select), out)
