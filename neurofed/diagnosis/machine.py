"""The machine's GPU and disk, and what its steward has set."""

import os
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path

from neurofed.diagnosis.findings import Finding
from neurofed_common.errors import NeuroFedError
from neurofed_node.settings import SETTINGS_FILE, SiteSettings
from neurofed_node.stewardship.policy import Policy
from neurofed_node.stewardship.steward import PAUSE_FILE

_LEAST_GB = 1  # a round of DenseNet121 keeps a few copies of its 45 MB
_AMPLE_GB = 10  # with a thousand preprocessed scans


def check_disk(state: Path) -> Finding:
    """`state` need not exist yet."""
    folder = next(path for path in (state.absolute(), *state.absolute().parents) if path.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
        cure = "Check its owner and that its volume is not read-only, or give another --state."
        return Finding.fault("disk", "disk-read-only", f"This user cannot write in {folder}. {cure}")
    free = shutil.disk_usage(folder).free / 1e9
    room, cure = f"{free:,.1f} GB are free for {state}", "Free some space, or move the folder to a larger disk."
    if free < _LEAST_GB:
        return Finding.fault("disk", "disk-full", f"Only {room}, and a run needs at least {_LEAST_GB} GB. {cure}")
    if free < _AMPLE_GB:
        return Finding.warning("disk", "disk-low", f"Only {room}, which large models or many scans would fill. {cure}")
    return Finding.ok("disk", f"{room}.")


def check_steward(state: Path) -> Iterator[Finding]:
    if (state / PAUSE_FILE).exists():
        yield Finding.warning("steward", "paused", "The node is paused. `neurofed resume` lets it go on.")
    if (state / SETTINGS_FILE).exists():
        try:
            Policy.load(SiteSettings.model_validate_json((state / SETTINGS_FILE).read_bytes()).policy)
        except NeuroFedError as error:
            yield Finding.fault("steward", "policy-unreadable", str(error))


def _driver_version() -> str | None:
    import pynvml

    try:
        pynvml.nvmlInit()
        return str(pynvml.nvmlSystemGetDriverVersion())
    except pynvml.NVMLError:
        return None


def check_gpu() -> Finding:
    """A site can train without one, so this is never a fault."""

    def missing(code: str, reason: str) -> Finding:
        return Finding.warning("gpu", code, f"Training will use the CPU, which is many times slower. {reason}")

    import torch

    with warnings.catch_warnings(action="ignore"):
        if torch.cuda.is_available():
            return Finding.ok("gpu", f"Training will use the {torch.cuda.get_device_name(0)}.")
    driver, cuda = _driver_version(), torch.version.cuda
    if not cuda:
        also = "" if driver else " No NVIDIA driver is in sight either."
        return missing("gpu-cpu-build", f"torch {torch.__version__} is a CPU build.{also} Install a CUDA build.")
    if not driver:
        return missing("gpu-no-driver", "No NVIDIA driver is in sight. Install one, and give a container --gpus=all.")
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return missing("gpu-hidden", f"CUDA_VISIBLE_DEVICES is {chosen!r}, which leaves no usable GPU. Unset it.")
    return missing(
        "gpu-unusable",
        f"With driver {driver}, torch's CUDA {cuda} finds no GPU. Check that `nvidia-smi` shows one, and a CUDA "
        "version at least that high. If not, upgrade the driver.",
    )
