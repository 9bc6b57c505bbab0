"""What a site's steward decides."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from neurofed_common.errors import NeuroFedError, SiteError
from neurofed_common.logs import LogFormat
from neurofed_common.v1.task_pb2 import FAILURE_LABEL_NOT_OFFERED

CREDENTIAL_FILE = "credential.json"
SETTINGS_FILE = "settings.json"  # in the state folder, as of the node's last start


class LabelSource(BaseModel, frozen=True):
    """Where one label is in this site's tables, and how to read it."""

    name: str
    column: str
    missing_values: tuple[float, ...] = ()
    real_values: tuple[float, ...] = ()


class SiteSettings(BaseModel, frozen=True):
    data: Path
    state: Path
    labels: tuple[LabelSource, ...]
    min_subjects: int
    selection: dict[str, str] = {}
    policy: Path | None = None
    unattended: bool = False  # for `local`, where one person owns all the data, so nothing waits for approval
    preprocessed: Path | None = None  # in place of a folder in the state, for `local`, which keeps no state
    reports: Path | None = None  # likewise
    pool: tuple[Path, ...] = ()  # other nodes' state folders, whose training people this one joins, for `local`
    lazy_torch: bool = False  # for `local`, which knows when its plan needs no network
    in_series: bool = False  # for an experiment of many short runs: one worker serves all, and writes no report
    threads: int | None = None
    split_seed: int | None = None  # in place of a secret, for someone who owns every site's data
    log_format: LogFormat = "text"

    @property
    def store(self) -> Path:
        """Where raw scans go once they are preprocessed."""
        return self.preprocessed or self.state / "preprocessed"

    @property
    def scan_root(self) -> Path:
        derivative = self.selection.get("derivative")
        return self.data / "derivatives" / derivative if derivative else self.data

    def report_folder(self, run_id: str) -> Path:
        return (self.reports or self.state / "reports") / re.sub(r"[^\w-]", "_", run_id)[:100]

    def limited_to(self, names: Iterable[str] | None) -> Self:
        kept = {name.casefold() for name in names or ()}
        labels = tuple(label for label in self.labels if names is None or label.name.casefold() in kept)
        return self.model_copy(update={"labels": labels})

    def label(self, name: str) -> LabelSource:
        for label in self.labels:
            if label.name.casefold() == name.casefold():
                return label
        offered = ", ".join(label.name for label in self.labels)
        raise SiteError(
            FAILURE_LABEL_NOT_OFFERED,
            f'A plan asked for the label "{name}", but this site offers only: {offered}. '
            "To allow it, add it to --labels.",
        )


def parse_labels(
    labels: str | Iterable[str], missing_values: Iterable[float] = (), real_values: Iterable[float] = ()
) -> tuple[LabelSource, ...]:
    """Each label is `NAME`, or `NAME=COLUMN` where this site's column is called something else."""
    sources, missing, real = [], tuple(missing_values), tuple(real_values)
    for label in filter(str.strip, labels.split(",") if isinstance(labels, str) else labels):
        name, _, column = (part.strip() for part in label.partition("="))
        if not name:
            raise NeuroFedError(f"{label!r} is not a label. Write --labels as age, or as age,sdmt=SDMT_total.")
        sources.append(LabelSource(name=name, column=column or name, missing_values=missing, real_values=real))
    if not sources:
        raise NeuroFedError("No label is offered. Name the columns that researchers may use, as in --labels age.")
    return tuple(sources)
