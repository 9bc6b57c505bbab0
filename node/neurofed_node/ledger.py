"""Whom earlier plans' conditions have let in. Two cohorts that differ by one person give away that person's values."""

from collections.abc import Iterable
from pathlib import Path

from pydantic import BaseModel

from neurofed_common.errors import SiteError, require_format
from neurofed_common.files import write_private
from neurofed_common.v1.task_pb2 import FAILURE_COHORT_TOO_CLOSE
from neurofed_node.datasets.bids import Scan

FORMAT = 1


class _Cut(BaseModel, frozen=True):
    inside: frozenset[str]
    outside: frozenset[str]


class _Ledger(BaseModel):
    format: int = FORMAT
    cuts: list[_Cut] = []


def enter(path: Path, everyone: Iterable[Scan], eligible: Iterable[Scan], min_subjects: int) -> None:
    """Only people who were there both times count, so that new scans never block a plan."""
    ledger = _Ledger.model_validate_json(path.read_bytes()) if path.exists() else _Ledger()
    require_format(path, ledger.format, FORMAT)
    inside = frozenset(scan.person for scan in eligible)
    cut = _Cut(inside=inside, outside=frozenset(scan.person for scan in everyone) - inside)
    for earlier in ledger.cuts:
        if 0 < len(moved := (cut.inside & earlier.outside) | (cut.outside & earlier.inside)) < min_subjects:
            raise SiteError(
                FAILURE_COHORT_TOO_CLOSE,
                f"Refused a plan whose cohort differs from an earlier one by {len(moved)} people, whose values would "
                f"show by subtraction. To allow it anyway, delete {path}.",
            )
    if cut not in ledger.cuts:
        write_private(path, _Ledger(cuts=[*ledger.cuts, cut]).model_dump_json().encode())
