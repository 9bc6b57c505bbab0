"""Runs wait in the order of submission, and one trains at a time: a site has one GPU."""

import asyncio
import logging
import re
import secrets
import sqlite3
import statistics
from collections.abc import Sequence
from pathlib import Path

from neurofed_common.arms import POOL, arms_of
from neurofed_common.errors import NeuroFedError
from neurofed_common.files import empty_folder
from neurofed_common.plan import Plan
from neurofed_common.runs import has_ended, present_arm, rounds_done, status_word
from neurofed_common.text import suggest
from neurofed_common.v1 import run_pb2
from neurofed_common.v1.control_pb2 import SITE_STATE_INVITED, SubmitRunRequest
from neurofed_common.v1.run_pb2 import Fit, Run
from neurofed_common.weights import Noted
from neurofed_coordinator import workflow
from neurofed_coordinator.federation import Federation
from neurofed_coordinator.run_store import RunStore
from neurofed_coordinator.sites import Sites
from neurofed_coordinator.step import Step

log = logging.getLogger(__name__)

_ETA_ROUNDS = 5  # the pace is the median of this many recent rounds


class RunQueue:
    def __init__(self, store: RunStore, sites: Sites, spools: Path) -> None:
        self.store = store
        self.federation: Federation | None = None
        self.latest_id: str | None = None  # of the run in training, or else the last since this start
        self._sites = sites
        self._spools = spools
        self._training: asyncio.Task[None] | None = None
        spools.mkdir(exist_ok=True)

    @property
    def step(self) -> Step | None:
        """The open step of the run in training."""
        return self.federation.step if self.federation else None

    def waiting_for(self, run: Run) -> set[str]:
        return self.step.waiting_for if self.step and self.step.run.id == run.id else set()

    def submit(self, plan: Plan, submitter: str, request: SubmitRunRequest, files: Sequence[Noted]) -> Run:
        plan = plan.model_copy(update={"sites": self._roster(plan)})
        if not plan.training_sites:
            raise NeuroFedError("Every site is in `test_sites`, so none would train.")
        slug = "-".join(re.findall("[a-z0-9]+", plan.name.lower()))[:30].strip("-") or "run"
        run = Run(
            id=f"{slug}-{secrets.token_hex(4)}",
            name=plan.name,
            plan=plan.model_dump_json(),
            submitter=submitter,
            status=run_pb2.RUN_STATUS_QUEUED,
            sites=plan.sites,
            fits=[Fit(planned_rounds=arm.plan.rounds) for arm in arms_of(plan)],
            origin=request.origin if plan.init else None,
            split_seed=request.split_seed if request.HasField("split_seed") else None,
            attachments=len(files),
        )
        for index, file in enumerate(files):
            self.store.save_attachment(run.id, index, file)
        run.submitted_at.GetCurrentTime()
        self.store.save(run)
        self.advance()
        return run

    def cancel(self, run: Run) -> None:
        self._stop(run, run_pb2.RUN_STATUS_CANCELLED)
        self.advance()

    def drop_site(self, name: str) -> None:
        """A run needs all its sites, so those that wait for a revoked one can never finish."""
        for run in self.store.unfinished():
            if name in run.sites:
                self._stop(run, run_pb2.RUN_STATUS_FAILED, f'Site "{name}" was revoked. Submit the plan without it.')
        self.advance()

    def eta_seconds(self, run: Run) -> float | None:
        recent = self.store.rounds(run.id, after=rounds_done(run) - _ETA_ROUNDS)
        if not recent or has_ended(run):
            return None
        left = sum(fit.planned_rounds - fit.finished_rounds for fit in run.fits if not fit.tested)
        return statistics.median(past.seconds for past in recent) * left

    def advance(self) -> None:
        """Start or resume the oldest unfinished run, unless one is training."""
        if self.federation or not (waiting := self.store.unfinished()):
            return
        run = waiting[0]
        log.info(
            "Run %s starts at round %d.", run.id, run.fits[present_arm(run)].finished_rounds + 1, extra={"run": run.id}
        )
        run.status = run_pb2.RUN_STATUS_RUNNING
        self.store.save(run)
        self.federation, self.latest_id = Federation(run, self._sites, self._spools), run.id
        self._training = asyncio.create_task(self._train(self.federation))

    async def suspend(self) -> None:
        """Stop working, and leave the run to be resumed at the next start."""
        if self._training:
            self._training.cancel()
            await asyncio.wait([self._training])

    def _roster(self, plan: Plan) -> tuple[str, ...]:
        known = {site.name: site.state for site in self._sites.describe()}
        if known.pop(POOL, None) is None and "pooled" in plan.compare:
            raise NeuroFedError(
                "`compare: pooled` needs every site's scans in one place, so it is only for `neurofed local`."
            )
        names = [
            *(plan.sites or [name for name, state in known.items() if state != SITE_STATE_INVITED]),
            *plan.test_sites,
        ]
        if not names or not known:
            raise NeuroFedError("No site has joined yet. Run `neurofed invite NAME`, and start a node with it.")
        for name in names:
            if name not in known:
                raise NeuroFedError(f'The plan names the site "{name}", which is not a member. {suggest(name, known)}')
        return tuple(sorted(set(names)))

    async def _train(self, federation: Federation) -> None:
        run, status, message = federation.run, run_pb2.RUN_STATUS_FAILED, ""
        try:
            await workflow.train(federation, federation.plan, self.store)
            status = run_pb2.RUN_STATUS_COMPLETED
        except NeuroFedError as error:
            message = str(error)
        except (OSError, sqlite3.Error):
            log.exception("Run %s cannot use the state folder.", run.id)
            message = "The coordinator cannot write to its state folder. Ask its operator to check the disk."
        except Exception:
            log.exception("Run %s met an unexpected error.", run.id)
            message = "The coordinator met an unexpected error. Its log has the detail."
        # A failure must record the last round that was committed, not the one in hand.
        self._end(run if status == run_pb2.RUN_STATUS_COMPLETED else self.store.find(run.id), status, message)
        self.advance()

    def _stop(self, run: Run, status: run_pb2.RunStatus.ValueType, message: str = "") -> None:
        if has_ended(run):
            raise NeuroFedError(f"Run {run.id} has ended already. `neurofed fetch` gets what it left.")
        if self.federation and self._training and self.federation.run.id == run.id:
            self._training.cancel()
        self._end(run, status, message)

    def _end(self, run: Run, status: run_pb2.RunStatus.ValueType, message: str) -> None:
        if self.federation and self.federation.run.id == run.id:
            self.federation = None
            empty_folder(self._spools)  # first, since a full disk is one way to fail
            self._sites.wake()
        run.status, run.error = status, message
        run.ended_at.GetCurrentTime()
        self.store.save(run)
        self.store.prune(run)
        log.info("Run %s %s. %s", run.id, status_word(run), message, extra={"run": run.id})
