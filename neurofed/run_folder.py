"""A run's folder: the model, the plan, the history, the result and the report."""

import csv
import io
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import yaml

from neurofed.results import RunResult, summarise
from neurofed_common import scores
from neurofed_common.errors import NeuroFedError
from neurofed_common.files import replacing
from neurofed_common.plan import parse_plan
from neurofed_common.runs import status_word
from neurofed_common.tensors import Layout, Tensors
from neurofed_common.v1.control_pb2 import FetchRunResponse
from neurofed_common.v1.run_pb2 import Round, Run
from neurofed_common.weights import save_weights

MODEL_FILE = "model.safetensors"
_FILES = (MODEL_FILE, "plan.yaml", "history.csv", "report.html", "result.json")


class Record(NamedTuple):
    run: Run
    rounds: list[Round]
    model: Tensors


def receive(parts: Iterable[FetchRunResponse]) -> Record:
    run, rounds, manifest, payload = Run(), [], None, bytearray()
    for part in parts:
        match part.WhichOneof("part"):
            case "run":
                run = part.run
            case "round":
                rounds.append(part.round)
            case "model":
                manifest = part.model
            case "chunk":
                payload += part.chunk
    if manifest is None:
        raise NeuroFedError(f"Run {run.id} ({status_word(run)}) has no finished round to fetch. {run.error}".strip())
    model = Tensors(Layout.from_manifest(manifest), np.frombuffer(payload, np.uint8))
    if model.digest != manifest.digest:
        raise NeuroFedError("The model was damaged on its way here. Fetch it again.")
    return Record(run, rounds, model)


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


def _history(record: Record) -> str:
    text = io.StringIO()
    table, sites = csv.writer(text), record.run.sites
    by_site = [f"{kind}_mae:{site}" for kind in ("training", "validation") for site in sites]
    table.writerow(["round", "seconds", "learning_rate", "training_mae", "validation_mae", *by_site])
    for finished in record.rounds:
        figures = [
            *(finished.seconds, finished.learning_rate, scores.training_mae(finished), scores.validation_mae(finished)),
            *(
                part[site].mae if site in part else None
                for part in (finished.training, finished.validation)
                for site in sites
            ),
        ]
        table.writerow([finished.number, *("" if value is None else f"{value:.5g}" for value in figures)])
    return text.getvalue()


def write_run_folder(folder: Path, record: Record, overwrite: bool) -> RunResult:
    from neurofed.report import render_report  # matplotlib is slow to import

    run, result, plan = record.run, summarise(record.run), parse_plan(record.run.plan)
    require_free(folder, overwrite, run.id)
    folder.mkdir(parents=True, exist_ok=True)

    def write(name: str, text: str) -> None:
        with replacing(folder / name) as draft:
            draft.write_text(text, encoding="utf-8", newline="")

    # First, since it marks the folder as this run's: a fetch that breaks off can then be repeated.
    write("result.json", result.model_dump_json(indent=2) + "\n")
    notes = {
        "run": run.id,
        "plan": plan.model_dump(mode="json"),
        "label_mean": run.scale.mean,
        "label_sd": run.scale.sd,
        "synthetic": result.synthetic,
    }
    save_weights(folder / MODEL_FILE, record.model, notes)
    write("plan.yaml", yaml.safe_dump(notes["plan"], sort_keys=False, allow_unicode=True))
    write("history.csv", _history(record))
    write("report.html", render_report(plan, result, record.rounds, record.model.digest))
    return result
