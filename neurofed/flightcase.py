"""The way over from FLightcase: its plan and settings, as a plan and as options for each node."""

import logging
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from neurofed.defaults import StrPath
from neurofed_common.errors import NeuroFedError
from neurofed_common.plan import parse_plan
from neurofed_common.plan_parts import PROTOCOLS
from neurofed_common.text import check_member_name
from neurofed_node.datasets import bids
from neurofed_node.datasets.splits import TEST_SHARE

log = logging.getLogger(__name__)

_Settings = TypeVar("_Settings", bound=BaseModel)


class _Plan(BaseModel):
    n_rounds: int
    n_epochs_per_round: int = 1
    lr: float
    pat_lr_red: int
    pat_stop: int
    lr_reduce_factor: float
    val_fraction: float = 0.2
    test_fraction: float = 0.2
    n_clients_set: int | None = None
    n_splits: int = 1
    criterion: Literal["l1loss"] = "l1loss"
    optimizer: Literal["adam"] = "adam"
    agg_algorithm: Literal["fedavg", "fedavg_non-weighted"] = "fedavg"
    modalities_to_include: dict[Literal["anat"], list[str]] = {"anat": ["T1w"]}


class _Client(BaseModel):
    """Its passwords and addresses are never read."""

    client_name: str
    bids_root_path: str
    workspace_path_client: str
    colnames_dict: dict[str, str | None]
    derivative_name: str | None = None
    subject_sessions: Any = None
    batch_size: int = 10


class _Server(BaseModel):
    initial_state_dict_path: str | None = None
    expected_clients: list[str] = []


def _read(kind: type[_Settings], path: StrPath) -> _Settings:
    if not Path(path).is_file():
        raise NeuroFedError(f"There is no file {path}. Check the path.")
    try:
        return kind.model_validate(bids.read_sidecar(Path(path)))
    except ValidationError as error:
        problem = error.errors()[0]
        raise NeuroFedError(f"{path} is not as FLightcase has it: {problem['loc'][0]}: {problem['msg']}.") from None


def _node(client: _Client, label: str, scan_name: str) -> dict[str, Any]:
    if client.subject_sessions:
        raise NeuroFedError(
            f"{client.client_name} lists subject_sessions, and a node would use everyone. "
            "Mark those people in a column, take the list out, and give the plan a `where`."
        )
    if client.colnames_dict.get("id", "participant_id") != "participant_id":
        log.warning("%s: rename the column %s to participant_id.", client.client_name, client.colnames_dict["id"])
    if client.colnames_dict.get("session") not in (None, "session", "session_id"):
        log.warning("%s: rename the column %s to session_id.", client.client_name, client.colnames_dict["session"])
    selection = bids.entities(Path(f"sub-any_{scan_name}")) | (
        {"derivative": client.derivative_name} if client.derivative_name else {}
    )
    column = client.colnames_dict.get("label") or label
    return {
        "data": client.bids_root_path,
        "state": str(Path(client.workspace_path_client, "neurofed")),
        "labels": label if column == label else f"{label}={column}",
        **({"select": selection} if selection else {}),
    }


def _training(old: _Plan, clients: list[_Client], site_count: int) -> dict[str, Any]:
    if (old.val_fraction, old.test_fraction) != (0.2, TEST_SHARE):
        log.warning(
            "The fractions are not carried over: each site keeps 20% for the test, and resamples the rest 75/25."
        )
    if len(sizes := {client.batch_size for client in clients}) > 1:
        log.warning("The clients' batch sizes differ, and a plan has one. It gets the smallest, %d.", min(sizes))
    if old.n_clients_set and not site_count:
        log.warning("n_clients_set is taken to be of three sites. Give --server, or correct `averaged_share`.")
    settings = {
        "batch_size": min(sizes, default=10),
        "epochs": old.n_epochs_per_round,
        "learning_rate": old.lr,
        "plateau_rounds": old.pat_lr_red,
        "plateau_factor": old.lr_reduce_factor,
        "patience": old.pat_stop,
        "resamples": old.n_splits,
        "averaged_share": min(1, round(old.n_clients_set / (site_count or 3), 3)) if old.n_clients_set else 1,
        "weighting": "size" if old.agg_algorithm == "fedavg" else "equal",
    }
    return {key: value for key, value in settings.items() if PROTOCOLS["flightcase"].get(key) != value}


def from_flightcase(
    plan: StrPath,
    *,
    out: StrPath,
    clients: Iterable[StrPath] = (),
    server: StrPath | None = None,
    model: str = "densenet121",
    label: str = "",
) -> list[Path]:
    """Write plan.yaml, and a file for `neurofed node --config` for each client. Returns their paths."""
    old, nodes = _read(_Plan, plan), [_read(_Client, path) for path in clients]
    hub = _read(_Server, server) if server else _Server()
    if not (label := label or next((client.colnames_dict.get("label") or "" for client in nodes), "")):
        raise NeuroFedError("FL_plan.json does not name the label. Give --client, or --label.")
    names = old.modalities_to_include.get("anat") or ["T1w"]
    contrasts = [bids.suffix(Path(name)) for name in names]
    for name in names[1:]:
        if bids.entities(Path(f"sub-any_{name}")).items() - bids.entities(Path(f"sub-any_{names[0]}")).items():
            log.warning("%s is not carried over: of several such scans, a node takes the plainest name.", name)
    derived = any(client.derivative_name for client in nodes)  # and so preprocessed by the sites already
    content = {
        "name": f"{label}-from-flightcase",
        "input": {
            "modality": contrasts if contrasts[1:] else contrasts[0],
            **({"preprocess": "none"} if derived else {}),
        },
        "label": label,
        "model": model,
        "rounds": old.n_rounds,
        "protocol": "flightcase",
        **({"sites": hub.expected_clients} if hub.expected_clients else {}),
        **({"init": str(Path(hub.initial_state_dict_path).absolute())} if hub.initial_state_dict_path else {}),
        "training": _training(old, nodes, len(hub.expected_clients) or len(nodes) * (len(nodes) > 1)),
    }
    parse_plan(content, f"The plan made from {plan}")
    files = {Path(out, "plan.yaml"): content}
    for client in nodes:
        name = re.sub(r"\W", "-", check_member_name(client.client_name))
        files[Path(out, f"node-{name}.yaml")] = _node(client, label, names[0])
    for path in files:
        if path.exists():
            raise NeuroFedError(f"{path} exists. Give another --out.")
    Path(out).mkdir(parents=True, exist_ok=True)
    for path, settings in files.items():
        path.write_text(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True), encoding="utf-8")
    log.info(
        "The plan's model is %s. Check that it is what architecture.py builds, and which layers that freezes.", model
    )
    return list(files)
