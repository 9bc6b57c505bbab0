"""Wall time to FLightcase's best validation MAE: its own server and clients, and then `neurofed local`.

Both get the same preprocessed scans, and the clock runs from the first process's start. FLightcase trains
DenseNet121 on the first plan's grid, with its paper's settings. Its validation people have been trained on, and
NeuroFed's have not. The ratio is for the first plan.
"""

import argparse
import csv
import json
import os
import re
import subprocess
import sys
import time
from itertools import accumulate
from pathlib import Path

import nibabel as nib
import pandas as pd

import neurofed
from neurofed_common.grid import Grid
from neurofed_common.plan import load_plan
from neurofed_node import machine
from neurofed_node.anatomy.grid import affine_of, coarsen
from rig import ENVIRONMENT, PARTIES, free_address, rigged

THEIR_PLAN = {
    "n_epochs_per_round": 1,
    "n_splits": 5,
    "n_clients_set": 2,
    "agg_algorithm": "fedavg",
    "lr": 0.001,
    "pat_lr_red": 3,
    "lr_reduce_factor": 0.5,
    "pat_stop": 20,
    "train_fraction": 0.6,
    "val_fraction": 0.2,
    "test_fraction": 0.2,
    "criterion": "l1loss",
    "optimizer": "adam",
    "modalities_to_include": {"anat": ["T1w.nii.gz"]},
}
ARCHITECTURE = "from monai.networks.nets import DenseNet121\nnet_architecture = DenseNet121(3, 1, 1)\n"


def plain_copy(derivative, folder, grid):
    """On the plan's grid, and with the file names that FLightcase looks for."""
    for scan in derivative.glob("sub-*/anat/*_T1w.nii.gz"):
        person, image = scan.parent.parent.name, nib.load(scan)
        coarse = coarsen(image.get_fdata(dtype="f4"), Grid(float(image.header.get_zooms()[0]), image.shape), grid)
        (folder / person / "anat").mkdir(parents=True)
        nib.save(nib.Nifti1Image(coarse, affine_of(grid)), folder / person / "anat" / f"{person}_T1w.nii.gz")
    pd.read_csv(derivative / "participants.tsv", sep="\t").to_csv(folder / "participants.tsv", sep="\t", index=False)
    return folder


def flightcase(rig, sites, rounds):
    """Each round's validation MAE, with the seconds since the start."""
    (server := rig.folder / "server").mkdir()
    (server / "FL_plan.json").write_text(json.dumps(THEIR_PLAN | {"n_rounds": rounds}))
    (server / "architecture.py").write_text(ARCHITECTURE)
    url, threads = f"http://{free_address()}", max(1, machine.cores() // len(sites))
    common = {"moderator_url_dl": url, "moderator_url_ul": url, "username_dl_ul": "", "password_dl_ul": ""}
    environment = ENVIRONMENT | {"PYTHONPATH": ".venv-flightcase", "OMP_NUM_THREADS": str(threads)}

    def start(name, role, argument, stdout=subprocess.DEVNULL):
        if isinstance(argument, dict):
            (path := rig.folder / f"{name}.json").write_text(json.dumps(common | argument))
            argument = path
        command = sys.executable, "-u", "-P", PARTIES / "flightcase.py", role, argument
        return rig.start(name, *command, environment=environment, stdout=stdout, text=True)

    start("moderator", "moderator", url)
    started = time.monotonic()
    for name, data in sites.items():
        settings = {"client_name": name, "workspace_path_client": str(rig.folder / f"client-{name}"), "batch_size": 10}
        settings |= {"bids_root_path": str(data), "colnames_dict": {"id": "participant_id", "label": "age"}}
        start(name, "client", settings | {"preferred_device": "cuda:0"})
    settings = {"workspace_path_server": str(server), "expected_clients": list(sites)}
    for line in start("server", "server", settings, subprocess.PIPE).stdout:
        if found := re.search(r"val loss avg: (\S+)", line):
            print(point := (round(float(found[1]), 2), round(time.monotonic() - started, 1)), file=sys.stderr)
            yield point
        if "Sending final model" in line:
            return


def ours(plan, sites, out):
    """The same. Testing and the report are counted as if they came first."""
    os.environ["XDG_CACHE_HOME"], started = str(out.with_name("cache")), time.monotonic()
    neurofed.local(plan, sites, out=out, progress=False)
    whole = time.monotonic() - started
    with (out / "history.csv").open() as file:
        rows = list(csv.DictReader(file))
    elapsed = list(accumulate(float(row["seconds"]) for row in rows))
    return [(float(row["validation_mae"]), whole - elapsed[-1] + at) for row, at in zip(rows, elapsed, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sites", type=Path, nargs="+", help="preprocessed folders with ages")
    parser.add_argument("--plans", type=Path, nargs="+", default=[Path("examples/brain-age-coarse.yaml")])
    parser.add_argument("--rounds", type=int, default=100, help="the most for FLightcase")
    options, results = parser.parse_args(), {}
    grid, sites = load_plan(options.plans[0]).input.grid, {site.name: site for site in options.sites}
    with rigged() as rig:
        plain = {name: plain_copy(data, rig.folder / name, grid) for name, data in sites.items()}
        points = list(flightcase(rig, plain, options.rounds))
    target, seconds = min(points)
    results["flightcase"] = {"best": target, "seconds": seconds, "rounds": len(points), "all_seconds": points[-1][1]}
    for plan in options.plans:
        with rigged() as rig:
            points = ours(plan, sites, rig.folder / "out")
        reached = next((round(at, 1) for error, at in points if error <= target), None)
        results[plan.stem] = {"best": round(min(points)[0], 2), "seconds": reached, "all_seconds": round(points[-1][1])}
    first = results[options.plans[0].stem]["seconds"]
    print(json.dumps({"ratio": first and round(seconds / first, 2), **results}))


if __name__ == "__main__":
    main()
