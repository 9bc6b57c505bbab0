"""A plan's test error over several splits, beside pooled training, each site alone, and FLightcase's protocol.

FLightcase's protocol gets at least as many passes over the data as the plan allows itself.
"""

import argparse
import json
import math
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

import neurofed
from neurofed_common.text import read_yaml

PASSES_A_ROUND = 5 * 0.75  # in FLightcase's protocol


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plan", type=Path)
    parser.add_argument("sites", type=Path, nargs="+", help="BIDS folders")
    parser.add_argument("--splits", type=int, default=5)
    parser.add_argument("--compare", default="pooled,single")
    options = parser.parse_args()
    plan, sites = read_yaml(options.plan), {site.name: site for site in options.sites}
    theirs = plan | {"protocol": "flightcase", "rounds": math.ceil(int(plan["rounds"]) / PASSES_A_ROUND)}
    variants = {
        "default": (plan, options.compare),
        "flightcase": (theirs, ""),
        "flightcase, with standardised labels": (theirs | {"training": {"standardise_labels": True}}, ""),
    }
    errors = defaultdict(list)
    for seed in range(options.splits):
        for name, (variant, compare) in variants.items():
            with tempfile.TemporaryDirectory() as out:
                how = {"compare": compare, "split_seed": seed, "progress": False}
                result = neurofed.local(variant, sites, out=out, **how)
            for model, tested in {name: result, **result.comparisons}.items():
                errors[model].append(tested.test.mae)
        errors["the mean"].append(result.test.baseline_mae)
        print(f"split {seed}:", {model: round(found[-1], 2) for model, found in errors.items()}, flush=True)
    print(
        json.dumps(
            {
                model: {"mean": round(np.mean(found), 2), "sd": round(np.std(found), 2)}
                for model, found in errors.items()
            }
        )
    )


if __name__ == "__main__":
    main()
