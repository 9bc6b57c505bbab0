"""Federated learning for brain imaging. Each function here is the command of the same name."""

import importlib
import os
from typing import TYPE_CHECKING

# gRPC reads this when it is imported. Its own log lines only repeat what our messages explain.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

if TYPE_CHECKING:
    from neurofed import atlas
    from neurofed.auditing import audit
    from neurofed.backups import backup, restore
    from neurofed.checking import check
    from neurofed.control import cancel, fetch, invite, login, revoke, run, runs, sites, submit, watch
    from neurofed.demonstration import demo, demo_sites
    from neurofed.diagnosis.command import doctor
    from neurofed.flightcase import from_flightcase
    from neurofed.importing import extract, import_connectomes
    from neurofed.local_federation import local
    from neurofed.matching.command import match
    from neurofed.matching.experiments import match_experiment, match_sweep
    from neurofed.prediction import predict
    from neurofed.preprocessing import preprocess
    from neurofed.results import RunResult
    from neurofed.servers import coordinator, node
    from neurofed.stewarding import approve, pause, resume, withdraw
    from neurofed_common.errors import NeuroFedError
    from neurofed_common.plan import Plan

__all__ = [
    "NeuroFedError",
    "Plan",
    "RunResult",
    "approve",
    "atlas",
    "audit",
    "backup",
    "cancel",
    "check",
    "coordinator",
    "demo",
    "demo_sites",
    "doctor",
    "extract",
    "fetch",
    "from_flightcase",
    "import_connectomes",
    "invite",
    "local",
    "login",
    "match",
    "match_experiment",
    "match_sweep",
    "node",
    "pause",
    "predict",
    "preprocess",
    "restore",
    "resume",
    "revoke",
    "run",
    "runs",
    "sites",
    "submit",
    "watch",
    "withdraw",
]

# Imported on first use, so that a coordinator never loads torch, and `--help` loads next to nothing.
_HOMES = {
    "NeuroFedError": "neurofed_common.errors",
    "Plan": "neurofed_common.plan",
    "RunResult": "neurofed.results",
    "audit": "neurofed.auditing",
    **dict.fromkeys(("approve", "pause", "resume", "withdraw"), "neurofed.stewarding"),
    "backup": "neurofed.backups",
    "check": "neurofed.checking",
    "coordinator": "neurofed.servers",
    "demo": "neurofed.demonstration",
    "demo_sites": "neurofed.demonstration",
    "doctor": "neurofed.diagnosis.command",
    "extract": "neurofed.importing",
    "import_connectomes": "neurofed.importing",
    "from_flightcase": "neurofed.flightcase",
    "local": "neurofed.local_federation",
    "match": "neurofed.matching.command",
    "match_experiment": "neurofed.matching.experiments",
    "match_sweep": "neurofed.matching.experiments",
    "node": "neurofed.servers",
    "predict": "neurofed.prediction",
    "preprocess": "neurofed.preprocessing",
    "restore": "neurofed.backups",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'neurofed' has no attribute {name!r}")
        if name == "atlas":
            return importlib.import_module("neurofed.atlas")
        return getattr(importlib.import_module(_HOMES.get(name, "neurofed.control")), name)

    def __dir__():
        return __all__
