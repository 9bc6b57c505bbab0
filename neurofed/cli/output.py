"""What commands print."""

import logging
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from neurofed_common.phrasing import SYNTHETIC_NOTICE, figure, ratio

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


def print_json(content: Any) -> None:
    from pydantic_core import to_json

    print(to_json(content, indent=2, ensure_ascii=True).decode())


def print_table(*rows: Sequence[str]) -> None:
    """Plain columns that are never cut short, so that an id can be copied."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def _print_label(result: "RunResult", label: str) -> None:
    masked = result.privacy and result.privacy.secure_aggregation
    places = {**({} if masked else result.sites), "All sites": result}
    places |= {f"Compared: {name}": model for name, model in result.comparisons.items()}
    tests = {name: place.labels[label] for name, place in places.items()}
    has_classes = any(test and test.mae is None for test in tests.values())
    rows = [
        (
            "SITE",
            "TEST SCANS",
            *(("AUC", "BALANCED ACCURACY", "") if has_classes else ("MAE", "GUESSING THE MEAN", "PEARSON R")),
        )
    ]
    for name, test in tests.items():
        if not test:
            absent = any(absence.site == name and absence.test for absence in result.absences)
            rows.append((name, "absent" if absent else "too few", "", "", ""))
        elif has_classes:
            rows.append((name, str(test.auc_n or "too few"), ratio(test.auc), ratio(test.balanced_accuracy), ""))
        else:
            rows.append((name, str(test.n), figure(test.mae), figure(test.baseline_mae), ratio(test.pearson_r)))
    print_table(*rows)


def print_result(result: "RunResult", out: Path | None) -> None:
    print(f"Run {result.run}: {result.status}. The model kept is from round {result.best_round} of {result.rounds}.")
    for label in result.labels if result.status == "completed" else ():
        if len(result.labels) > 1:
            print(f"\n{label}:")
        _print_label(result, label)
    for absence in result.absences:
        missed = [f"{len(absence.rounds)} of {result.rounds} rounds"] * bool(absence.rounds) + [
            "the test"
        ] * absence.test
        print(f'Site "{absence.site}" was left out of {" and ".join(missed)}: it {absence.reason}.')
    if result.privacy and result.privacy.epsilon:
        print(f"Privacy spent: ε ≤ {max(result.privacy.epsilon.values()):.3g} at δ = {result.privacy.delta:g}.")
    if result.synthetic:
        print(SYNTHETIC_NOTICE)
    if out:
        print(f"Report: {out / 'report.html'}")
