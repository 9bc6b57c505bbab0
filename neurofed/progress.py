"""A run's progress on standard error: a line for each round, and on a terminal a live view below."""

from types import TracebackType
from typing import Self

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from neurofed.wording import activity_word, duration, figure, state_word
from neurofed_common import scores
from neurofed_common.runs import is_synthetic
from neurofed_common.v1.control_pb2 import SITE_STATE_ONLINE, WatchRunResponse
from neurofed_common.v1.run_pb2 import RUN_STATUS_QUEUED

_SITES_SHOWN = 10


class ProgressDisplay:
    def __init__(self, enabled: bool) -> None:
        # Names are the users' text, never markup.
        self._console = Console(
            stderr=True, quiet=not enabled, markup=False, highlight=False, emoji=False, soft_wrap=True
        )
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
        run = news.run
        self._say_once(f"Run {run.id}, at {', '.join(run.sites)}")
        if run.cohorts:
            scans = sum(cohort.train.scans for cohort in run.cohorts.values())
            self._say_once(f"Training on {scans} {'synthetic ' * is_synthetic(run)}scans")
        eta = f"about {duration(max(1, news.eta_seconds))} left" if news.eta_seconds else ""
        for finished in news.rounds:
            self._console.print(
                f"Round {finished.number}/{run.planned_rounds}  training MAE {figure(scores.training_mae(finished))}  "
                f"validation MAE {figure(scores.validation_mae(finished))}  {finished.seconds:.1f} s"
                + (f"  {eta}" if eta and finished.number == run.finished_rounds else "")
            )
        absent = ", ".join(f"{s.name} ({state_word(s)})" for s in news.waiting_for if s.state != SITE_STATE_ONLINE)
        self._held_up_by(
            "Queued behind another run" if run.status == RUN_STATUS_QUEUED else absent and f"Waiting for {absent}"
        )

        view = Table.grid(padding=(0, 2))
        view.add_row(
            f"Round {run.finished_rounds}/{run.planned_rounds}",
            ProgressBar(run.planned_rounds, run.finished_rounds, 30),
            eta,
        )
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
