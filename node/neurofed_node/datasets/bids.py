"""The files of a BIDS folder: their names, their sidecars, and the choice among several."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from neurofed_common.errors import NeuroFedError
from neurofed_common.text import read_text, suggest

Selection = Mapping[str, str]  # a value for each entity that is chosen, as in {"acq": "mprage"}

NATIVE = "native"  # stands for an entity that a name lacks, such as the space of a raw scan
_MAX_SIDECAR_BYTES = 16 * 2**20


class Scan(NamedTuple):
    """One session of one person."""

    person: str  # as in the folder's name: sub-01
    session: str | None = None  # ses-1

    def __str__(self) -> str:
        return f"{self.person} {self.session}" if self.session else self.person

    @property
    def stem(self) -> str:
        return "_".join(filter(None, self))

    def folder(self, root: Path, datatype: str) -> Path:
        return root.joinpath(*filter(None, self), datatype)


def entities(path: Path) -> dict[str, str]:
    """The `key-value` pairs after `sub-` in a file's name. pybids' parser knows only its own, and is slow to import."""
    return dict(pair.split("-", 1) for pair in path.name.split("_")[1:-1] if "-" in pair)


def _known_keys() -> dict[str, str]:
    """Each entity's key, by that key and by its full name."""
    from bids.layout import Config

    known = Config.load("bids").entities | Config.load("derivatives").entities
    keys = {name: found[1] for name, entity in known.items() if (found := re.search(r"([a-z]+)-\(", entity.pattern))}
    return {key: key for key in (*keys.values(), "stat", "meas", "feature", "derivative")} | keys


def suffix(path: Path) -> str:
    return path.name.rpartition("_")[2].partition(".")[0]


def parse_selection(text: str) -> dict[str, str]:
    """From `acq=mprage,run=2`. `acq-mprage` means the same."""
    selection = {}
    for pair in filter(str.strip, text.split(",")):
        key, _, value = (part.strip() for part in (pair if "=" in pair else pair.replace("-", "=", 1)).partition("="))
        if key not in (known := _known_keys()):
            raise NeuroFedError(f'--select has no "{key}". {suggest(key, known)}')
        if not value:
            raise NeuroFedError(f"--select needs a value for {key}, as in --select acq=mprage,run=2.")
        selection[known[key]] = value.removeprefix(f"{known[key]}-")
    return selection


def mismatches(path: Path, selection: Selection) -> int:
    return sum(entities(path).get(key, NATIVE).lstrip("0") != wanted.lstrip("0") for key, wanted in selection.items())


def preferred(paths: Iterable[Path], selection: Selection) -> Path:
    """The nearest to the selection, then the one with the fewest entities in its name, then the lowest run."""

    def rank(path: Path) -> tuple[int, int, str, str]:
        return mismatches(path, selection), path.name.count("_"), entities(path).get("run", "").zfill(9), path.name

    return min(paths, key=rank)


def _listed(folder: Path, prefix: str) -> list[Path]:
    try:
        return [folder / name for name in sorted(os.listdir(folder)) if name.startswith(prefix)]  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError):
        return []


def people(root: Path) -> list[Path]:
    return [path for path in _listed(root, "sub-") if path.is_dir()]


def files_of(person: Path, datatypes: Iterable[str]) -> Iterator[tuple[Scan, list[Path]]]:
    """Each session's files in these subfolders, with any dangling links.

    Only they are listed. An index of the whole dataset would crawl sourcedata/, and stop at one malformed sidecar.
    """
    for session in (None, *(path.name for path in _listed(person, "ses-"))):
        scan = Scan(person.name, session)
        base = scan.folder(person.parent, "")
        folders = [
            folder for name in datatypes for folder in (sorted(base.glob(name)) if "*" in name else [base / name])
        ]
        if files := [path for folder in folders for path in _listed(folder, "sub-")]:
            yield scan, files


def read_sidecar(path: Path) -> dict[str, Any]:
    """A JSON file's keys, or none if there is no such file."""
    if not path.exists():
        return {}
    try:
        content = json.loads(read_text(path, _MAX_SIDECAR_BYTES).strip() or "{}")
    except json.JSONDecodeError as error:
        raise NeuroFedError(f"{path}, line {error.lineno} is not valid JSON: {error.msg}. Correct it.") from None
    return content if isinstance(content, dict) else {}
