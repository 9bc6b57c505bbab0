"""A site's BIDS folder. Every command reads one through this class, so all of them see the same scans."""

import os
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from neurofed_common.errors import NeuroFedError, SiteError
from neurofed_common.v1.task_pb2 import FAILURE_SCANS_UNREADABLE
from neurofed_node.datasets import bids
from neurofed_node.datasets.bids import NATIVE, Scan, Selection
from neurofed_node.datasets.findings import Findings

SYNTHETIC_KEYWORD = "synthetic"
DESCRIPTION_FILE = "dataset_description.json"


def unreadable(message: str) -> SiteError:
    return SiteError(FAILURE_SCANS_UNREADABLE, message)


class Dataset:
    def __init__(self, root: Path, selection: Selection | None = None, without: Collection[str] = ()) -> None:
        """The people in `without` count as not being there."""
        self._without = without
        self.selection = dict(selection or {})
        derivative = self.selection.pop("derivative", None)
        self.root = root / "derivatives" / derivative if derivative else root
        if not self.root.is_dir() or not os.access(self.root, os.R_OK | os.X_OK):
            raise unreadable(f"{self.root} is not a folder that this user can read. Check the path.")

    @cached_property
    def label_root(self) -> Path:
        """A derivative with no table of its own, as fMRIPrep leaves it, has those of the dataset that it lies in."""
        above = self.root.resolve().parent
        borrows = above.name == "derivatives" and not (self.root / "participants.tsv").exists()
        return above.parent if borrows else self.root

    @cached_property
    def description(self) -> dict[str, Any]:
        with suppress(NeuroFedError):
            return bids.read_sidecar(self.root / DESCRIPTION_FILE)
        return {}

    @property
    def is_synthetic(self) -> bool:
        """Whether the description has the keyword that the demo cohort carries."""
        keywords = self.description.get("Keywords")
        return isinstance(keywords, list) and SYNTHETIC_KEYWORD in keywords

    @cached_property
    def people(self) -> list[str]:
        return [folder.name for folder in bids.people(self.root) if folder.name not in self._without]

    @property
    def has_anatomy(self) -> bool:
        return any(next(self.root.glob(f"sub-*/{within}anat/sub-*_T1w.nii*"), None) for within in ("", "ses-*/"))

    def files(self, datatypes: Sequence[str], wanted: Callable[[Path], bool], what: str) -> Findings[list[Path]]:
        """Each session's wanted files that fit the selection. A person with none is skipped."""
        found = Findings[list[Path]]()
        for person in self.people:
            reason, before = f"it has no {what}", len(found.values)
            try:
                for scan, paths in bids.files_of(self.root / person, datatypes):
                    if paths := list(filter(wanted, paths)):
                        reason = f"it has no {what} that fits --select"
                    if paths := [path for path in paths if not bids.mismatches(path, self.selection)]:
                        found.values[scan] = paths
            except PermissionError:
                reason = "this user may not read its folder"
            if len(found.values) == before:
                found.skipped[Scan(person)] = reason
        return found

    def anatomy(self, contrast: str) -> Findings[Path]:
        """One scan of this contrast for each session, all in one space."""
        found = self.files(["anat"], _is_scan_of(contrast), f"{contrast} scan")
        if not found.values:
            hint = f"Give the top of a BIDS folder, which holds sub-01/anat/sub-01_{contrast}.nii.gz."
            fitting = " that fit --select" * bool(self.selection)
            raise unreadable(f"{self.root} has no {contrast} scans{fitting}. {hint}")
        spaces = {space_of(path) for paths in found.values.values() for path in paths}
        if NATIVE not in spaces and len(spaces) > 1:
            raise unreadable(
                f"{self.root} has scans in several spaces ({', '.join(sorted(spaces))}). "
                f"Choose one, as in --select space={min(spaces)}."
            )
        space, chosen = NATIVE if NATIVE in spaces else spaces.pop(), Findings[Path](skipped=found.skipped)
        for scan, paths in found.values.items():
            if usable := [path for path in paths if space_of(path) == space]:
                chosen.values[scan] = bids.preferred(usable, {})
                if len(usable) > 1:
                    chosen.note(scan, f"{chosen.values[scan].name} is used, of {len(usable)} (--select chooses)")
            else:
                chosen.skipped[scan] = "its only scan is in a template's space, and the others are native"
        return chosen

    def beside(self, scan: Path, contrast: str) -> Path | None:
        """The same session's scan of another contrast, in the same space."""
        others = filter(_is_scan_of(contrast), scan.parent.glob("sub-*"))
        paths = [path for path in others if space_of(path) == space_of(scan)]
        return bids.preferred(paths, self.selection) if paths else None


def space_of(path: Path) -> str:
    return bids.entities(path).get("space", NATIVE)


def _is_scan_of(contrast: str) -> Callable[[Path], bool]:
    endings = f"_{contrast}.nii", f"_{contrast}.nii.gz"
    return lambda path: path.name.endswith(endings) and bids.entities(path).get("part", "mag") == "mag"
