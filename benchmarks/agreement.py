"""The largest difference from Flower's strategies, and from pooled neuroCombat on ABIDE split by scanner."""

import argparse
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from pydantic import TypeAdapter

from neurofed_common import combat
from neurofed_common.strategies import StrategySettings
from neurofed_common.tensors import Tensors
from neurofed_coordinator.average import weighted_mean
from neurofed_coordinator.strategies import FoldingStrategy, Update, strategy_for
from neurofed_node.connectomes.features import log_edges
from neurofed_node.connectomes.files import ConnectomeFiles
from neurofed_node.datasets.dataset import Dataset
from rig import ENVIRONMENT, PARTIES

ADAPTIVE = {"learning_rate": 0.05, "beta1": 0.9, "beta2": 0.99, "tau": 1e-9}
SETTINGS = {
    "fedavg": {},
    "fedavgm": {"learning_rate": 0.8, "momentum": 0.9},
    "fedadam": ADAPTIVE,
    "fedyogi": ADAPTIVE,
    "qfedavg": {"q": 2, "lipschitz": 0.01},
    "median": {},
    "trimmed-mean": {"trim": 0.2},
}


def from_peer(python, script, given, out):
    np.savez(out.with_name("given.npz"), **given)
    command = [python, "-P", PARTIES / script, out.with_name("given.npz"), out]
    subprocess.run(command, check=True, env=ENVIRONMENT, stdout=subprocess.DEVNULL)
    return np.load(out)


def spooled(folder, sites):
    """`sites` holds each one's arrays, weight and loss."""
    for index, (arrays, *rest) in enumerate(sites):
        tensors = Tensors.pack(arrays)
        tensors.payload.tofile(folder / str(index))
        yield Update(folder / str(index), tensors.layout, *rest)


def mean_of(updates):
    return weighted_mean(updates[0].layout, [(update.path, update.weight) for update in updates])


def flower(python, folder):
    """Ten rounds of seven sites' random updates to 1,000 weights."""
    rng = np.random.default_rng(0)
    given = {
        "first": rng.standard_normal(1000, np.float32),
        "updates": rng.standard_normal((10, 7, 1000), np.float32) / 10,
        "losses": rng.uniform(0.2, 2, (10, 7)),
        "sizes": rng.integers(20, 500, 7),
    }
    theirs = from_peer(python, "flower_rules.py", given, folder / "flower.npz")
    for name, settings in SETTINGS.items():
        strategy = strategy_for(TypeAdapter(StrategySettings).validate_python({"name": name, **settings}))
        sizes = [1] * 7 if name == "qfedavg" else given["sizes"].tolist()  # Flower's takes no account of size
        state, weights = {}, {"w": given["first"]}
        for steps, losses in zip(given["updates"], given["losses"], strict=True):
            trained = [{"w": weights["w"] + step} for step in steps]
            updates = list(spooled(folder, zip(trained, sizes, losses, strict=True)))
            folded = strategy.fold(weights, updates) if isinstance(strategy, FoldingStrategy) else mean_of(updates)
            state, weights = strategy.step(state, weights, folded.arrays())
        print(f"{name}: {np.abs(weights['w'] - theirs[name]).max():.1e}")


def neurocombat(python, folder, abide, atlas):
    """Everyone, with age, sex and diagnosis kept, by the functions that sites and the coordinator call."""
    files = ConnectomeFiles(Dataset(abide))
    paths = {scan.person: found for scan, found in files.by_atlas[atlas].items()}
    people = pd.read_csv(abide / "participants.tsv", sep="\t")
    features = np.stack([log_edges(files.read(paths[name]).matrix) for name in people.participant_id]).astype(float)
    columns = {"age": people.age, "sex": people.sex == "M", "diagnosis": people.diagnosis == "control"}
    covariates, scanners = np.column_stack([*columns.values()]).astype(float), pd.factorize(people.scanner_site)[0]
    sites = [scanners == scanner for scanner in np.unique(scanners)]

    def mean(contribution, *shared):
        parts = [(contribution(features[rows], covariates[rows], *shared), int(rows.sum())) for rows in sites]
        return mean_of(list(spooled(folder, parts))).arrays()

    effects = combat.effects_from(mean(combat.covariate_moments))
    reference, ours = combat.Reference(effects, **mean(combat.residual_moments, effects)), np.empty_like(features)
    for rows in sites:
        own = features[rows], covariates[rows]
        ours[rows] = combat.estimate(*own, reference).apply(*own, effects)
    given = {"features": features, "site": scanners, "numbers": ["age"], "classes": ["sex", "diagnosis"]}
    theirs = from_peer(
        python, "neurocombat.py", given | dict(zip(columns, covariates.T, strict=True)), folder / "c.npy"
    )
    print(
        f"ComBat, {len(features)} people at {len(sites)} scanners, {features.shape[1]:,} edges: "
        f"{np.abs(ours - theirs).max():.1e}. It moves an edge by up to {np.abs(theirs - features).max():.2f}."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer_python", help="an interpreter that has flwr and neuroCombat")
    parser.add_argument("abide", type=Path, help="a BIDS folder with age, sex, diagnosis and scanner_site")
    parser.add_argument("--atlas", default="cc200")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        flower(options.peer_python, Path(folder))
        neurocombat(options.peer_python, Path(folder), options.abide, options.atlas)


if __name__ == "__main__":
    main()
