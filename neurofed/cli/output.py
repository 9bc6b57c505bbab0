"""What commands print."""

import dataclasses
import json
import logging
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from neurofed.results import RunResult


class _CurrentStderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # the terminal may have closed
            print(record.getMessage(), file=sys.stderr)  # looked up each time, since the live view replaces it


def show_log() -> None:
    logger = logging.getLogger()
    logger.addHandler(_CurrentStderr())
    logging.getLogger("neurofed").setLevel(logging.INFO)


def print_json(items: Sequence[Any]) -> None:
    print(json.dumps([dataclasses.asdict(item) for item in items], indent=2, default=lambda time: time.isoformat()))


def print_table(*rows: Sequence[str]) -> None:
    """Plain columns that are never cut short, so that an id can be copied."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def print_result(result: "RunResult", out: Path | None) -> None:
    from neurofed.wording import SYNTHETIC_NOTICE, figure

    print(f"Run {result.run}: {result.status}. The model kept is from round {result.best_round} of {result.rounds}.")
    if result.status == "completed":
        rows = [("SITE", "TEST SCANS", "MAE", "GUESSING THE MEAN", "PEARSON R")]
        for name, test in (*((name, site.test) for name, site in result.sites.items()), ("All sites", result.test)):
            if test:
                r = "n/a" if test.pearson_r is None else f"{test.pearson_r:.2f}"
                rows.append((name, str(test.n), figure(test.mae), figure(test.baseline_mae), r))
            else:
                rows.append((name, "too few", "", "", ""))
        print_table(*rows)
    if result.synthetic:
        print(SYNTHETIC_NOTICE)
    if out:
        print(f"Report: {out / 'report.html'}")
