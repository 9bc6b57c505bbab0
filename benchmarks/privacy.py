"""Accuracy against ε: one plan over some sites, without noise and at each ε, on several splits.

python benchmarks/privacy.py PLAN SITE_FOLDER...
"""

import argparse
import csv
import json
import statistics
import tempfile
from pathlib import Path

import neurofed
from neurofed_common.plan import load_plan


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plan", type=Path)
    parser.add_argument("sites", type=Path, nargs="+")
    parser.add_argument("--epsilons", type=float, nargs="+", default=[0, 16, 8, 4, 2, 1], help="0 is for no noise")
    parser.add_argument("--splits", type=int, default=3)
    options = parser.parse_args()
    plan, sites = load_plan(options.plan).model_dump(), {folder.name: folder for folder in options.sites}
    for epsilon in options.epsilons:
        found = []
        for split in range(options.splits):
            with tempfile.TemporaryDirectory() as out:
                keys = {"privacy": plan["privacy"] | {"epsilon": epsilon or None}, "seed": split}
                test = neurofed.local(plan | keys, sites, out=out, split_seed=split, progress=False).test
                with Path(out, "history.csv").open() as file:
                    validation = min(float(row["validation_mae"]) for row in csv.DictReader(file))
            found.append((validation, test.mae, test.pearson_r, test.baseline_mae))
        means = (round(statistics.mean(column), 2) for column in zip(*found, strict=True))
        names = "validation_mae", "mae", "pearson_r", "baseline_mae"
        print(json.dumps({"epsilon": epsilon or None, **dict(zip(names, means, strict=True))}), flush=True)


if __name__ == "__main__":
    main()
