"""Each map between a dataset's atlases: its quality outside the reference cohort, and seconds to fit and apply."""

import argparse
import itertools
import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from threadpoolctl import threadpool_limits

import neurofed
from neurofed_node import machine
from neurofed_node.connectomes import fitting
from neurofed_node.connectomes.atlas_map import AtlasMap
from neurofed_node.connectomes.connectome import from_series
from neurofed_node.connectomes.files import ConnectomeFiles
from neurofed_node.connectomes.tables import Table
from neurofed_node.datasets.dataset import Dataset


def seconds_for_10000(way, connectomes):
    """Side by side, as a node maps them."""
    with ThreadPoolExecutor(machine.cores()) as pool, threadpool_limits(1):
        started = time.perf_counter()
        list(pool.map(way, connectomes))
        return round((time.perf_counter() - started) / len(connectomes) * 10_000, 1)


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
            seconds = {way.__name__: seconds_for_10000(way, connectomes) for way in (made.apply, made.log_edges)}
            print(f"{source} → {target}, {len(pairs)} people: {row}; for 10,000 at that pace: {seconds}", flush=True)
    print(json.dumps({"slowest_fit_s": slowest}))


if __name__ == "__main__":
    main()
