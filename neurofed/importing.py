"""Bringing connectomes into BIDS: from other layouts, or from preprocessed BOLD."""

import csv
import json
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from os import PathLike
from pathlib import Path

import numpy as np

from neurofed.defaults import StrPath
from neurofed.progress import counting
from neurofed_common.errors import NeuroFedError
from neurofed_common.files import replacing
from neurofed_common.regions import ATLAS_NAME
from neurofed_node.anatomy.volume import UnusableScanError
from neurofed_node.connectomes import foreign
from neurofed_node.connectomes.files import is_series
from neurofed_node.connectomes.tables import Table, read_table, require_size, write_table
from neurofed_node.datasets import bids, tables
from neurofed_node.datasets.bids import Scan, parse_selection
from neurofed_node.datasets.dataset import DESCRIPTION_FILE, Dataset
from neurofed_node.datasets.findings import Excluded, Findings
from neurofed_node.datasets.ids import Ids
from neurofed_node.datasets.labels import LabelTables
from neurofed_node.preprocessing.label_copies import copy_labels

log = logging.getLogger(__name__)

_MAKER = "NeuroFed connectomes"


@dataclass(frozen=True)
class Imported:
    scans: int
    excluded: list[Excluded]


def _start(out: Path, atlas: str) -> None:
    """Several atlases may go into one folder, one after the other."""
    if not re.fullmatch(ATLAS_NAME, atlas):
        raise NeuroFedError(f'"{atlas}" cannot name an atlas. Use letters and digits only.')
    out.mkdir(parents=True, exist_ok=True)
    if any(out.iterdir()) and _MAKER not in str(Dataset(out).description.get("GeneratedBy")):
        raise NeuroFedError(f"{out} holds other files. Give a new or empty folder for the output.")
    description = {"Name": out.resolve().name, "BIDSVersion": "1.10.0", "DatasetType": "derivative"}
    made = {"GeneratedBy": [{"Name": _MAKER, "Version": version("neurofed")}]}
    (out / DESCRIPTION_FILE).write_text(json.dumps(description | made, indent=2) + "\n")


def _write(path: Path, table: Table) -> Path:
    require_size(table.values.shape[1], path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists():  # from an earlier batch, whose person this may not be
        earlier = read_table(path, square=not is_series(path)).values
        if earlier.shape != table.values.shape or not np.allclose(earlier, table.values, 1e-4, equal_nan=True):
            raise NeuroFedError(f"{path} exists, with other values. Give this batch its own IDs, or its own folder.")
    write_table(path, table)
    return path


def _finish(found: Findings[Path]) -> Imported:
    found.log()
    if not found.values:
        raise NeuroFedError("Nothing could be brought in. The lines above say why.")
    log.info("The first is %s.", next(iter(found.values.values())).name)
    return Imported(len(found.values), found.excluded)


def _person(text: str) -> str:
    return "sub-" + re.sub("[^A-Za-z0-9]", "", text.removeprefix("sub-"))


def _scan_of(path: Path, pattern: str, atlas: str) -> Scan:
    """By the pattern's group; or else by `sub-`; or else by the longest number in the name."""
    if pattern:
        found = [match[match.lastindex or 0] for match in re.finditer(pattern, str(path))][-1:]
    else:
        found = re.findall("sub-([A-Za-z0-9]+)", str(path))[-1:] or re.findall(
            r"\d+", re.sub(f"(?i){re.escape(atlas)}", "", path.name.partition(".")[0])
        )
    if not found:
        raise NeuroFedError(
            f"Cannot tell whose {path} is. Give --id-pattern, a regular expression whose group is the ID."
        )
    sessions = re.findall("ses-[A-Za-z0-9]+", str(path))
    return Scan(_person(max(found, key=len)), sessions[-1] if sessions else None)


def _unstacked(path: Path, stack: np.ndarray, people: Sequence[str]) -> Iterator[tuple[Scan, Table]]:
    stack = stack if stack.shape[0] != stack.shape[1] else np.moveaxis(stack, 2, 0)
    if stack.shape[1] != stack.shape[2]:
        raise NeuroFedError(f"{path} is a stack of tables that are not square. Save one file of time series a person.")
    if len(stack) != len(people):
        raise NeuroFedError(
            f"{path} is a stack of {len(stack)} matrices, and --participants has {len(people)} rows. "
            "It needs one row for each, in the stack's order."
        )
    return ((Scan(_person(person)), Table(matrix, None)) for person, matrix in zip(people, stack, strict=True))


def _regions(series: Sequence[Table]) -> int | None:
    """A header says which way round a table is. So does the one side that is the same in most files."""
    sides = Counter(side for table in series for side in set(table.values.shape[bool(table.labels) :]))
    usual = [side for side, count in sides.most_common() if count > len(series) / 2]
    if series and len(usual) != 1:
        shape = " × ".join(map(str, series[0].values.shape))
        raise NeuroFedError(f"The tables are such as {shape}. Give --regions to say which way round.")
    return usual[0] if usual else None


def _write_participants(out: Path, table: tables.Table, column: int) -> None:
    """Beside the rows of any earlier batch."""
    ids, path, people = Ids("sub-", Dataset(out).people), out / "participants.tsv", dict[str, list[dict[str, str]]]()
    for source, key in (*([(tables.Table.read(path, "participant_id"), 0)] if path.exists() else []), (table, column)):
        batch = defaultdict(list)
        for row in (row for row in source.rows if tables.cell(row, key)):
            person = ids.match(_person(row[key]), source.path) or _person(row[key])
            cells = {
                name: text
                for index, (name, text) in enumerate(zip(source.columns, row, strict=False))
                if name and text and index != key
            }
            batch[person].append({"participant_id": person} | cells | {"participant_id": person})
        people |= batch
    rows = [row for own in people.values() for row in own]
    with replacing(path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        names = list(dict.fromkeys(name for row in rows for name in row))
        writer = csv.DictWriter(file, names, restval="n/a", delimiter="\t", lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def import_connectomes(
    files: StrPath | Iterable[StrPath],
    *,
    atlas: str,
    out: StrPath,
    participants: StrPath | None = None,
    id_column: str = "participant_id",
    id_pattern: str = "",
    regions: int | None = None,
    variable: str = "",
    structural: bool = False,
    task: str = "rest",
) -> Imported:
    """Write time series or matrices as a BIDS derivative. A folder stands for all such files in it."""
    given = [Path(name) for name in ([files] if isinstance(files, str | PathLike) else files)]
    paths = [
        p
        for one in given
        for p in (sorted(one.rglob("[!.]*")) if one.is_dir() else [one])
        if p.name.casefold().endswith(foreign.ENDINGS)
    ]
    paths = [path for path in paths if not participants or path.resolve() != Path(participants).resolve()]
    for absent in (one for one in given if not one.exists()):
        raise NeuroFedError(f"There is no {absent}. Check the path.")
    if not paths:
        raise NeuroFedError(f"There is nothing to import. Give files that end in {', '.join(foreign.ENDINGS)}.")
    try:
        re.compile(id_pattern)
    except re.error as error:
        raise NeuroFedError(f"--id-pattern is not a regular expression: {error}.") from None
    people = tables.Table.read(Path(participants), tables.heading(id_column)) if participants else None
    column = (people.find(id_column) if people else 0) or 0
    read, found = dict[Scan, Table](), Findings[Path]()
    for path in paths:
        try:
            table = foreign.read_foreign(path, variable)
        except UnusableScanError as error:
            if len(paths) == 1:
                raise NeuroFedError(f"Cannot import: {error}.") from None
            found.skipped[_scan_of(path, id_pattern, atlas)] = str(error)
            continue
        ids = [tables.cell(row, column) for row in people.rows] if people else []
        for scan, one in (
            _unstacked(path, table.values, ids)
            if table.values.ndim == 3
            else [(_scan_of(path, id_pattern, atlas), table)]
        ):
            if read.setdefault(scan, one) is not one:
                raise NeuroFedError(
                    f"{path} is a second file for {scan}. Give one file a person, or a finer --id-pattern."
                )

    matrices = {scan for scan, table in read.items() if structural or foreign.is_matrix(table)}
    regions = regions or _regions([table for scan, table in read.items() if scan not in matrices])
    _start(out := Path(out), atlas)
    for scan, table in read.items():
        name = (
            f"task-{re.sub('[^A-Za-z0-9]', '', task)}_" * (not structural)
            + f"atlas-{atlas}_{'relmat' if scan in matrices else 'timeseries'}.tsv"
        )
        try:
            if scan not in matrices and table.values.shape[1] != regions:
                if len(table.values) != regions:
                    raise UnusableScanError(
                        f"its table is {' × '.join(map(str, table.values.shape))}, and has no side of {regions} regions"
                    )
                table = Table(table.values.T, None)
            found.values[scan] = _write(
                scan.folder(out, "dwi" if structural else "func") / f"{scan.stem}_{name}", table
            )
        except UnusableScanError as error:
            found.skipped[scan] = str(error)
    if people:
        _write_participants(out, people, column)
    return _finish(found)


def extract(
    data: StrPath,
    out: StrPath,
    *,
    atlas: str,
    volume: StrPath,
    denoise: str = "simple",
    select: str = "",
    progress: bool = True,
) -> Imported:
    """Regional time series from fMRIPrep's BOLD. `volume` has the regions' labels, or in 4D a map of each component."""
    from neurofed_node.connectomes.extraction import Extractor, is_bold  # nilearn is slow to import

    dataset, extractor, found = (
        Dataset(Path(data), parse_selection(select)),
        Extractor(Path(volume), denoise),
        Findings[Path](),
    )
    runs = dataset.files(["func"], is_bold, "preprocessed BOLD in a template's space")
    spaces = sorted({bids.entities(path)["space"] for paths in runs.values.values() for path in paths})
    if len(spaces) != 1:
        raise NeuroFedError(
            f"{dataset.root} has preprocessed BOLD in the spaces: {', '.join(spaces) or 'none'}. "
            "Choose the atlas's own, as in --select space=MNI152NLin2009cAsym."
        )
    _start(out := Path(out), atlas)
    with counting("Extracted", progress) as count:
        for done, (scan, paths) in enumerate(runs.values.items(), start=1):
            for path in paths:
                name = f"{path.name.partition('_space-')[0]}_atlas-{atlas}_stat-mean_timeseries.tsv"
                try:
                    found.values[scan] = _write(scan.folder(out, "func") / name, extractor.signals(path))
                except UnusableScanError as error:
                    found.skipped[scan] = str(error)
            count(done, len(runs.values))
    copy_labels(LabelTables(dataset.label_root, runs.values), Dataset(out).people, out)
    return _finish(found.after(runs))
