"""A run's folder: the model, the plan, the history, the result and the report."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import yaml

from neurofed.record import Record
from neurofed_common.errors import NeuroFedError
from neurofed_common.files import replacing
from neurofed_common.model_card import MODEL_FILE
from neurofed_common.weights import save_weights

if TYPE_CHECKING:
    from neurofed.results import RunResult

_FILES = (MODEL_FILE, "plan.yaml", "history.csv", "report.html", "result.json", "figures", "tables")


def earlier_result(folder: Path) -> dict[str, object]:
    with suppress(OSError, ValueError):
        if isinstance(result := json.loads((folder / "result.json").read_bytes()), dict):
            return result
    return {}


def require_free(folder: Path, overwrite: bool, run_id: str | None = None) -> None:
    """Find out before training, not after, that the results could not be written, or would replace other files."""
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise NeuroFedError(f"Cannot write into {folder}: {nearest} is not a writable folder. Give another --out.")
    taken = [name for name in _FILES if (folder / name).exists()]
    if taken and not overwrite and not (run_id and earlier_result(folder).get("run") == run_id):
        raise NeuroFedError(f"{folder} already has {', '.join(taken)}. Give another --out, or add --overwrite.")


def write_run_folder(folder: Path, record: Record, overwrite: bool) -> "RunResult":
    from neurofed.report import render_report  # matplotlib and scipy are slow to import
    from neurofed.report.tables import history
    from neurofed.results import summarise

    result = summarise(record.run, record.rounds)
    require_free(folder, overwrite, record.run.id)

    def write(name: str, text: str) -> None:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with replacing(folder / name) as draft:
            draft.write_text(text, encoding="utf-8", newline="")

    # First, since it marks the folder as this run's: a fetch that breaks off can then be repeated.
    write("result.json", result.model_dump_json(indent=2) + "\n")
    save_weights(folder / MODEL_FILE, *record.model)
    for name, file in zip(record.plan.files, record.files, strict=True):
        save_weights(folder / Path(name).name, *file)
    write("plan.yaml", yaml.safe_dump(record.model.notes["plan"], sort_keys=False, allow_unicode=True))
    write("history.csv", history(record))
    for name, text in render_report(record, result).items():
        if text:
            write(name, text)
        else:  # an earlier run's figure must not pass for this one's
            (folder / name).unlink(missing_ok=True)
    return result
