"""What became of each session in a derivative: where its scans came from, and their quality."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Self

from blake3 import blake3
from pydantic import BaseModel, ValidationError

from neurofed_common.files import replacing, stamp
from neurofed_node.datasets.bids import Scan
from neurofed_node.preprocessing.template import SPACE

FOLDER = "quality"


class Origin(BaseModel, frozen=True):
    name: str
    stamp: str
    digest: str  # empty if the file could not be read

    @classmethod
    def of(cls, path: Path, earlier: Self | None = None) -> Self:
        """A file is read again only if its size or times have changed."""
        now, digest = stamp(path), ""
        if earlier and (earlier.name, earlier.stamp) == (path.name, now):
            return earlier
        with suppress(OSError):
            digest = blake3().update_mmap(path).hexdigest(16)
        return cls(name=path.name, stamp=now, digest=digest)


class Verdict(BaseModel, frozen=True):
    origin: Origin
    score: float | None = None  # None if there is no image to judge
    measures: dict[str, float] = {}
    failure: str | None = None
    note: str | None = None


class Record(BaseModel, frozen=True):
    """Written last, so a session that has one is finished."""

    person: str
    session: str | None
    verdicts: dict[str, Verdict]  # by contrast

    @property
    def scan(self) -> Scan:
        return Scan(self.person, self.session)

    def failure(self, contrasts: Iterable[str] = ()) -> str | None:
        """Why the T1w, or one of these contrasts, cannot be used."""
        for contrast in ("T1w", *contrasts):
            if (verdict := self.verdicts.get(contrast)) and verdict.failure:
                return verdict.failure if contrast == "T1w" else f"as to its {contrast}, {verdict.failure}"
        return None

    @classmethod
    def read(cls, path: Path) -> Self | None:
        try:
            return cls.model_validate_json(path.read_bytes())
        except (FileNotFoundError, ValidationError):
            return None

    def write(self, root: Path) -> None:
        with replacing(record_file(root, self.scan)) as draft:
            draft.write_text(self.model_dump_json(indent=1), encoding="utf-8")


def preprocessed_file(root: Path, scan: Scan, contrast: str) -> Path:
    return scan.folder(root, "anat") / f"{scan.stem}_space-{SPACE}_desc-preproc_{contrast}.nii.gz"


def record_file(root: Path, scan: Scan) -> Path:
    return root / FOLDER / f"{scan.stem}.json"


def picture_file(root: Path, scan: Scan, contrast: str) -> Path:
    return root / FOLDER / f"{scan.stem}_{contrast}.jpg"


def all_records(root: Path) -> Mapping[Scan, Record]:
    records = map(Record.read, sorted(root.glob(f"{FOLDER}/sub-*.json")))
    return {record.scan: record for record in records if record}
