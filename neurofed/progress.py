"""A run's progress on standard error: a line for each round, and on a terminal a live view below."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import TracebackType
from typing import Self

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from neurofed.wording import activity_word, state_word
from neurofed_common import scores
from neurofed_common.arms import arms_of
from neurofed_common.errors import cause, explain
from neurofed_common.phrasing import duration, figure
from neurofed_common.plan import parse_plan
from neurofed_common.runs import is_synthetic, present_arm
from neurofed_common.v1.control_pb2 import SITE_STATE_ONLINE, WatchRunResponse
from neurofed_common.v1.run_pb2 import RUN_STATUS_QUEUED

_SITES_SHOWN = 10
_LINE_SECONDS = 10  # between the lines of a count, where there is no terminal


def _console(enabled: bool) -> Console:
    # Names are the users' text, never markup.
    return Console(stderr=True, quiet=not enabled, markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextmanager
def counting(verb: str, enabled: bool) -> Iterator[Callable[[int, int], None]]:
    """Yields what to call with the number done and the total."""
    console, started = _console(enabled), time.monotonic()
    said_at = started

    def show(done: int, total: int) -> None:
        nonlocal said_at
        now = time.monotonic()
        left = f", about {duration((now - started) / done * (total - done))} left" if 0 < done < total else ""
        view = Table.grid(padding=(0, 2))
        view.add_row(ProgressBar(total, done, 30), line := f"{verb} {done} of {total}{left}")
        live.update(view)
        if done and (done == total or (not console.is_terminal and now - said_at > _LINE_SECONDS)):
            console.print(line)
            said_at = now

    live = Live(console=console, transient=True, redirect_stdout=False)
    with live if console.is_terminal else nullcontext():
        yield show


class ProgressDisplay:
    def __init__(self, enabled: bool) -> None:
        self._console = _console(enabled)
        self._live = Live(console=self._console, transient=True, redirect_stdout=False)
        self._said: set[str] = set()
        self._hold_up = ""

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self._live.stop()

    def outage(self) -> None:
        self._held_up_by("The coordinator has stopped answering. The run resumes when it is back.")

    def show(self, news: WatchRunResponse) -> None:
        run, plan = news.run, parse_plan(news.run.plan)
        arms, what = arms_of(plan), "MAE" if plan.measures_mae else "loss"
        self._say_once(f"Run {run.id}, at {', '.join(run.sites)}")
        if run.cohorts:
            scans = sum(cohort.train.scans for cohort in run.cohorts.values())
            self._say_once(f"Training on {scans} {'synthetic ' * is_synthetic(run)}scans")
        eta = f"about {duration(max(1, news.eta_seconds))} left" if news.eta_seconds else ""
        for finished in news.rounds:
            if finished.arm:
                self._say_once(f"For comparison: {arms[finished.arm].name}")
            errors = scores.training_error(finished), scores.validation_error(finished, run.scales)
            training, validation = (figure(scores.value(error)) for error in errors)
            self._console.print(
                f"Round {finished.number}/{arms[finished.arm].plan.rounds}  training {what} {training}  "
                f"validation {what} {validation}  {finished.seconds:.1f} s"
                + "".join(f"  without {site}, which {cause(why)}" for site, why in sorted(finished.absent.items()))
                + (f"  {eta}" if eta and finished == news.rounds[-1] else "")
            )
        away = [site for site in news.waiting_for if site.state != SITE_STATE_ONLINE]
        reasons = [
            "Queued behind another run" * (run.status == RUN_STATUS_QUEUED),
            news.trouble and f"Waiting: {news.trouble}",
            f"Waiting for {', '.join(f'{site.name} ({state_word(site)})' for site in away)}" * bool(away),
            *(f"Waiting: {explain(s.name, s.trouble)}" for s in news.waiting_for if s.trouble and s not in away),
        ]
        self._held_up_by("\n".join(filter(None, reasons)))

        view = Table.grid(padding=(0, 2))
        fit = run.fits[present_arm(run)]
        bar = ProgressBar(fit.planned_rounds, fit.finished_rounds, 30)
        view.add_row(f"Round {fit.finished_rounds}/{fit.planned_rounds}", bar, eta)
        for site in news.waiting_for[:_SITES_SHOWN]:
            done = site.heartbeat.progress
            view.add_row(
                site.name, ProgressBar(1, done if 0 <= done <= 1 else 0, 30), activity_word(site) or state_word(site)
            )
        self._live.update(Group("", view))

    def _say_once(self, line: str) -> None:
        if line not in self._said:
            self._said.add(line)
            self._console.print(line)

    def _held_up_by(self, reason: str) -> None:
        if reason and reason != self._hold_up:
            self._console.print(reason)
        self._hold_up = reason
