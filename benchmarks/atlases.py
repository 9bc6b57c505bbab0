"""Each map between a dataset's atlases: its quality outside the reference cohort, and seconds to fit and apply."""

import argparse
import itertools
import json
import tempfile
import time
from pathlib import Path

import numpy as np

import neurofed
from neurofed_node.connectomes import fitting
from neurofed_node.connectomes.atlas_map import AtlasMap
from neurofed_node.connectomes.connectome import from_series
from neurofed_node.connectomes.files import ConnectomeFiles
from neurofed_node.connectomes.tables import Table
from neurofed_node.datasets.dataset import Dataset


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reference", type=Path, help="BIDS, with every atlas")
    parser.add_argument("others", type=Path, help="other people, with every atlas")
    options = parser.parse_args()
    atlases, slowest, others = sorted(ConnectomeFiles(Dataset(options.reference)).by_atlas), {}, Dataset(options.others)
    with tempfile.TemporaryDirectory() as folder:
        for source, target in itertools.permutations(atlases, 2):
            pairs, row = fitting.Reference.read(others, (source, target)).pairs, {}
            for method in ("transport", "regression"):
                started, path = time.perf_counter(), Path(folder, "map")
                neurofed.atlas.fit(options.reference, source=source, target=target, method=method, out=path)
                slowest[method] = max(slowest.get(method, 0), round(time.perf_counter() - started, 1))
                found = fitting.quality(made := AtlasMap.load(path), pairs)
                row[method] = found.edge_r, found.individual_r
            connectomes = [from_series(Table(series, None)) for series, _ in pairs]
            started = time.perf_counter()
            for connectome in connectomes:
                made.apply(connectome)
            seconds = np.round((time.perf_counter() - started) / len(pairs) * 10_000, 1)
            print(f"{source} → {target}, {len(pairs)} people: {row}; {seconds} s for 10,000 at that pace", flush=True)
    print(json.dumps({"slowest_fit_s": slowest}))


if __name__ == "__main__":
    main()
