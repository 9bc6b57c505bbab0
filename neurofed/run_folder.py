"""A run's folder: the model, the plan, the history, the result and the report."""

import json
import os
from collections.abc import Iterable, Mapping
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


def require_free(folder: Path, overwrite: bool, run_id: str | None = None, names: Iterable[str] = _FILES) -> None:
    """Find out before training, not after, that the results could not be written, or would replace other files."""
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise NeuroFedError(f"Cannot write into {folder}: {nearest} is not a writable folder. Give another --out.")
    taken = [name for name in names if (folder / name).exists()]
    if taken and not overwrite and not (run_id and earlier_result(folder).get("run") == run_id):
        raise NeuroFedError(f"{folder} already has {', '.join(taken)}. Give another --out, or add --overwrite.")


def write_files(folder: Path, texts: Mapping[str, str | None]) -> None:
    """A file with no text is deleted: an earlier run's must not pass for this one's."""
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if text is None:
            (folder / name).unlink(missing_ok=True)
        else:
            with replacing(folder / name) as draft:
                draft.write_text(text, encoding="utf-8", newline="")


def write_run_folder(folder: Path, record: Record, overwrite: bool) -> "RunResult":
    from neurofed.report import render_report  # matplotlib and scipy are slow to import
    from neurofed.report.tables import history
    from neurofed.results import summarise

    result = summarise(record.run, record.rounds)
    require_free(folder, overwrite, record.run.id)
    # First, since it marks the folder as this run's: a fetch that breaks off can then be repeated.
    write_files(folder, {"result.json": result.model_dump_json(indent=2) + "\n"})
    save_weights(folder / MODEL_FILE, *record.model)
    for name, file in zip(record.plan.files, record.files, strict=True):
        save_weights(folder / Path(name).name, *file)
    plan = yaml.safe_dump(record.model.notes["plan"], sort_keys=False, allow_unicode=True)
    write_files(folder, {"plan.yaml": plan, "history.csv": history(record)})
    write_files(folder, render_report(record, result))
    return result
