"""Scans per second for DenseNet121 at 130³, from BIDS files to updated weights, beside FLightcase's own loop.

Each side runs in a process of its own, on the same generated files, with the same torch. The first
round is reported apart: it holds NeuroFed's decoding and both sides' warm-up.
"""

import argparse
import contextlib
import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nibabel as nib
import numpy as np
import torch

SIDE, BATCH = 130, 10


def write_dataset(root, people):
    """Noise in a brain-sized ellipsoid, which compresses about as a skull-stripped scan does."""
    rng = np.random.default_rng(0)
    x, y, z = np.ogrid[:SIDE, :SIDE, :SIDE]
    brain = ((x - 65) / 50) ** 2 + ((y - 65) / 62) ** 2 + ((z - 65) / 48) ** 2 < 1
    rows = ["participant_id\tage"]
    for index in range(people):
        path = root / f"sub-{index}" / "anat" / f"sub-{index}_T1w.nii.gz"
        path.parent.mkdir(parents=True)
        if index < BATCH:
            scan = brain * rng.normal(100, 20, brain.shape)
            nib.save(nib.Nifti1Image(scan.astype(np.float32), np.diag([1.4, 1.4, 1.4, 1])), path)
        else:
            path.write_bytes((root / f"sub-{index % BATCH}/anat/sub-{index % BATCH}_T1w.nii.gz").read_bytes())
        rows.append(f"sub-{index}\t{rng.uniform(20, 80):.1f}")
    (root / "participants.tsv").write_text("\n".join(rows) + "\n")


def neurofed_rounds(root, scans, precision):
    """What the worker does for a Train task: weights in, one epoch, the optimiser's state saved, weights out."""
    from neurofed_common.plan import parse_plan
    from neurofed_common.v1.task_pb2 import LabelScale, Task
    from neurofed_node.settings import SiteSettings, parse_labels
    from neurofed_node.worker.job import Job
    from neurofed_node.worker.site import Site

    state = Path(tempfile.mkdtemp(dir=root.parent))
    everyone = {f"sub-{index}": "train" for index in range(scans)}
    (state / "splits.json").write_text(json.dumps({"secret": "", "people": everyone}))
    site = Site(SiteSettings(data=root, state=state, labels=parse_labels("age"), min_subjects=2))
    keys = {"name": "speed", "input": {"modality": "T1w", "preprocess": "none"}, "label": "age", "model": "densenet121"}
    plan = parse_plan(keys | {"training": {"batch_size": BATCH, "precision": precision}})
    model = None

    def one_round(number):
        nonlocal model
        if model is None:
            site.perform(Job(plan, Task(prepare={}), None, state, lambda _: None))
            _, model = site.perform(Job(plan, Task(initialise={}), None, state, lambda _: None))
        task = Task(
            train=Task.Train(round=number, learning_rate=1e-3),
            scales=[LabelScale(mean=50, sd=17, offset=50, factor=17)],
        )
        result, model = site.perform(Job(plan, task, model, state, lambda _: None))
        assert result.training.scans == scans

    return one_round


def flightcase_rounds(root, scans):
    """FLightcase's loader and `train`, with a fresh Adam each round. Its validation is left out, as ours is."""
    import pandas as pd
    from FLightcase.utils.deep_learning import data, train
    from monai.networks.nets import DenseNet121

    table = pd.read_csv(root / "participants.tsv", sep="\t")[:scans]
    table["path_T1w"] = [str(root / name / "anat" / f"{name}_T1w.nii.gz") for name in table.participant_id]
    loader = data.get_data_loader(
        table, "train", {"id": "participant_id", "label": "age", "path_T1w": "path_T1w"}, BATCH
    )
    network = DenseNet121(spatial_dims=3, in_channels=1, out_channels=1)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    train.evaluate = lambda *_: (0.0, [0.0], [0.0])

    def one_round(_):
        optimiser = train.get_optimizer("adam", network, 1e-3)
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            train.train(1, device, loader, None, optimiser, network, train.get_criterion("l1loss"), None)

    return one_round


def measure(side, root, scans, rounds):
    import monai  # noqa: F401  (before the clock starts, for both sides)

    one_round = flightcase_rounds(root, scans) if side == "flightcase" else neurofed_rounds(root, scans, side)
    seconds = []
    for number in range(1, rounds + 2):
        started = time.perf_counter()
        one_round(number)
        seconds.append(time.perf_counter() - started)
    figures = {"first_round_s": seconds[0], "scans_per_s": scans / statistics.median(seconds[1:])}
    if torch.cuda.is_available():
        figures["peak_gpu_gb"] = torch.cuda.max_memory_reserved() / 1e9
    return {name: round(value, 3) for name, value in figures.items()}


def main():
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scans", type=int, default=200 if on_gpu else 10)
    parser.add_argument("--rounds", type=int, default=3 if on_gpu else 2, help="after the first")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(json.dumps(measure(options.measure[0], Path(options.measure[1]), options.scans, options.rounds)))
        return

    from neurofed_node.training.precision import Compute
    from neurofed_node.worker.handle import ENVIRONMENT

    compute, results = Compute.best(), {}
    print(f"{options.scans} scans a round on {compute}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    sides = {"flightcase": "flightcase", "neurofed": "auto"} | ({"neurofed_float32": "float32"} if on_gpu else {})
    with tempfile.TemporaryDirectory() as folder:
        write_dataset(root := Path(folder, "bids"), options.scans)
        for name, side in sides.items():
            command = [sys.executable, *sys.argv, "--measure", side, root]
            own = {} if side == "flightcase" else ENVIRONMENT
            output = subprocess.check_output(command, env=own | os.environ, text=True)
            results[name] = json.loads(output.splitlines()[-1])
            print(name, results[name], flush=True)
    ratio = results["neurofed"]["scans_per_s"] / results["flightcase"]["scans_per_s"]
    print(json.dumps({"ratio": round(ratio, 2), **results}))


if __name__ == "__main__":
    main()
