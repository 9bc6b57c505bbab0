"""The strategies on unequal sites, each over a real local federation. It prints each site's MAE, by split and seed.

cohorts  each BIDS folder of T1w scans is a site
skewed   ABIDE by scanner, in the proportions of the FLightcase paper's sites (96 : 756 : 2,424)
hostile  ABIDE dealt into five sites, of which one sends its update with the sign flipped
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
import yaml

from neurofed import control
from neurofed.atlas.deals import gather, write_folder
from neurofed.local_federation import LocalFederation
from neurofed.submission import Submission
from neurofed_common import scores
from neurofed_common.plan import parse_plan
from neurofed_common.plan_parts import Label
from neurofed_node.datasets.dataset import Dataset
from neurofed_node.settings import SiteSettings, parse_labels

SCANS = {"input": {"modality": "T1w", "voxel_mm": 8, "shape": [20, 24, 20]}, "model": "sfcn", "rounds": 30}
EDGES = {"input": {"modality": "connectome", "atlas": "ho"}, "model": "mlp", "rounds": 60}
SMALL, MIDDLE, LARGE_SIZE = "SBL", "NYU", 436  # 18 : 136 : 436 people
MIN_SUBJECTS = 2  # the small site has about four test people
AGE = parse_labels("age")
NAMES = ("fedavg", "fedprox", "fedavgm", "fedadam", "fedyogi", "scaffold", "qfedavg", "fedbn", "fixbn", "median")
UNEQUAL = [*(f"strategy: {name}" for name in NAMES), "training: {weighting: equal}", "training: {batch_norm: local}"]
VARIANTS = {
    "cohorts": UNEQUAL,
    "skewed": [*UNEQUAL, "harmonise: combat"],
    "hostile": [
        f"{{name: {name}, strategy: {strategy}}}"
        for strategy in ("fedavg", "median", "trimmed-mean")
        for name in ("clean", "flipped")
    ],
}


def abide_sites(abide, folder, layout):
    reader = SiteSettings(data=abide, state=folder, labels=AGE, min_subjects=MIN_SUBJECTS)
    people = gather([Dataset(abide)], reader, Label("age"))
    scanners = pd.read_csv(abide / "participants.tsv", sep="\t", index_col="participant_id").scanner_site
    if layout == "hostile":
        order = np.random.default_rng(0).permutation(len(people))
        sites = {name: [people[index] for index in order[first::5]] for first, name in enumerate("abcde")}
    else:
        others = scanners[~scanners.isin([SMALL, MIDDLE])].value_counts().sort_index()
        groups = {
            "small": [SMALL],
            "middle": [MIDDLE],
            "large": others.index[others.cumsum() - others / 2 <= LARGE_SIZE],
        }
        sites = {name: [one for one in people if scanners[one.name] in group] for name, group in groups.items()}
    print("People:", {name: len(members) for name, members in sites.items()}, file=sys.stderr)
    return {
        name: write_folder(folder / name, members, ["ho"], {"age": [one.label for one in members]}, False).root
        for name, members in sites.items()
    }


def errors(federation, plan, part):
    """Of the round that was kept, and of guessing the mean, at each site and over all."""
    record = control._record(federation.run(Submission.of(plan), progress=False).run, federation.state, None)
    fit = record.run.fits[0]
    released = fit.tests if part == "test" else record.federated_rounds[fit.best_round - 1].validation
    by_site = {site: released[site].labels[0] for site in sorted(released)}
    by_site["all"] = scores.pooled(by_site.values())
    return [{site: getattr(score, kind) for site, score in by_site.items()} for kind in ("error", "baseline_error")]


def runs(sites, base, variants, seed, part, hostile):
    with LocalFederation(threads=1) as federation:
        common = {"labels": AGE, "min_subjects": MIN_SUBJECTS, "split_seed": seed, "in_series": True, "threads": 1}
        nodes = {
            name: SiteSettings(data=data, state=federation.folder / name, log_format="json", **common)
            for name, data in sites.items()
        }
        if hostile:
            name, settings = nodes.popitem()
        federation.open(nodes)
        if hostile:
            (invitation := federation.folder / "invitation").write_text(control.invite(name, state=federation.state))
            command = [sys.executable, "-m", "hostile_node", settings.model_dump_json(), invitation]
            environment = os.environ | {
                "PYTHONPATH": os.pathsep.join([str(Path(__file__).parent / "parties"), *sys.path[1:]])
            }
            federation.callback(
                federation.enter_context(
                    subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL)
                ).terminate
            )
        for variant in variants:
            keys = {"name": "benchmark", "label": "age", "sites": list(sites), "seed": seed}
            found, guessed = errors(federation, plan := parse_plan(base | keys | yaml.safe_load(variant)), part)
            print(json.dumps({"seed": seed, "variant": variant, **found}), file=sys.stderr, flush=True)
            yield variant, found
            if plan.training.centre_labels == "site":
                yield "guessing each site's mean", guessed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("layout", choices=VARIANTS)
    parser.add_argument("data", type=Path, nargs="+", help="BIDS folders. ABIDE's has age, scanner_site and atlas ho")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="each sets the split and the plan's")
    parser.add_argument("--part", choices=["test", "validation"], default="test", help="choose settings on the second")
    parser.add_argument("--plan", default="{}", help="YAML keys to change in every plan")
    parser.add_argument("--variant", action="append", help="YAML keys for one row, in place of the usual rows")
    options, found = parser.parse_args(), defaultdict(list)
    base = (SCANS if options.layout == "cohorts" else EDGES) | yaml.safe_load(options.plan)
    with tempfile.TemporaryDirectory() as folder:
        sites = {data.name: data.absolute() for data in options.data}
        if options.layout != "cohorts":
            sites = abide_sites(options.data[0], Path(folder), options.layout)
        for seed in options.seeds:
            variants = options.variant or VARIANTS[options.layout]
            for variant, by_site in runs(sites, base, variants, seed, options.part, options.layout == "hostile"):
                worst = max(error for site, error in by_site.items() if site != "all")
                found[variant].append(by_site | {"worst": worst})
    table = pd.DataFrame({variant: pd.DataFrame(rows).mean() for variant, rows in found.items()}).T
    for column in ("worst", "all"):
        table[f"{column} sd"] = [pd.DataFrame(rows)[column].std() for rows in found.values()]
        table[f"{column} %"] = 100 * (table[column] / table[column].iloc[0] - 1)
    print(table.round(2).to_string())


if __name__ == "__main__":
    main()
