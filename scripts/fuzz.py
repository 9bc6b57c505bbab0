"""Fuzz the manifest, chunk, invitation and plan parsers for longer than the tests do."""

import argparse
import resource
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.fuzzer import TARGETS, fuzz

ADDRESS_SPACE_BYTES = 3 * 2**30  # catches what libraries allocate out of Python's sight


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parsers", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--seconds", type=float, default=30, help="for each parser")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE_BYTES, ADDRESS_SPACE_BYTES))
    places = set()
    for name in options.parsers:
        counts, end = Counter(), time.monotonic() + options.seconds
        with tempfile.TemporaryDirectory() as folder:
            for data, result in fuzz(name, options.seed, Path(folder)):
                counts["fault" if isinstance(result, BaseException) else result] += 1
                if isinstance(result, BaseException):
                    frame = traceback.extract_tb(result.__traceback__)[-1]
                    if (place := f"{type(result).__name__} at {frame.filename}:{frame.lineno}") not in places:
                        places.add(place)
                        with tempfile.NamedTemporaryFile(prefix=f"fuzz-{name}-", delete=False) as file:
                            file.write(data)
                        print(f"{place}: {result!s:.200}\n  The input is in {file.name}")
                if time.monotonic() > end:
                    break
        print(f"{name}: {counts.total():,} inputs, {counts['accepted']:,} accepted, {counts['fault']} faults")
    sys.exit(bool(places))


if __name__ == "__main__":
    main()
