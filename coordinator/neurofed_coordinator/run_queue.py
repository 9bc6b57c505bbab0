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
from neurofed_common.audit import AuditLog
from neurofed_common.errors import NeuroFedError
from neurofed_common.files import empty_folder
from neurofed_common.plan import Plan, parse_plan
from neurofed_common.runs import has_ended, present_arm, rounds_done, status_word
from neurofed_common.text import suggest
from neurofed_common.v1 import run_pb2
from neurofed_common.v1.control_pb2 import SITE_STATE_INVITED, Site, SubmitRunRequest
from neurofed_common.v1.run_pb2 import Fit, Run
from neurofed_common.v1.task_pb2 import FAILURE_UNSPECIFIED
from neurofed_common.weights import Noted
from neurofed_coordinator import workflow
from neurofed_coordinator.federation import Federation
from neurofed_coordinator.run_store import DamagedError, RunStore
from neurofed_coordinator.sites import Sites

log = logging.getLogger(__name__)

_ETA_ROUNDS = 5  # the pace is the median of this many recent rounds
_MEND_SECONDS = 2  # between tries, while the state folder is full or damaged
MAX_UNFINISHED = 100  # for each researcher


class RunQueue:
    def __init__(self, store: RunStore, sites: Sites, spools: Path, audit: AuditLog) -> None:
        self.store = store
        self._trouble = "", 0  # and the rounds that were done when it was last met
        self._audit = audit
        self.federation: Federation | None = None
        self.latest_id: str | None = None  # of the run in training, or else the last since this start
        self._sites = sites
        self._spools = spools
        self._training: asyncio.Task[None] | None = None
        spools.mkdir(exist_ok=True)

    def trouble(self, run: Run) -> str:
        """What keeps the coordinator itself from finishing this run's next round."""
        message, rounds = self._trouble
        return message if self.federation and (self.federation.run.id, rounds) == (run.id, rounds_done(run)) else ""

    def waiting_for(self, run: Run) -> list[Site]:
        """The sites that owe an answer, each with what keeps it."""
        steps = self.federation.steps if self.federation and self.federation.run.id == run.id else []
        troubles = {site: step.troubles.get(site, FAILURE_UNSPECIFIED) for step in steps for site in step.waiting_for}
        waiting = [site for site in self._sites.describe() if site.name in troubles]
        for site in waiting:
            site.trouble = troubles[site.name]
        return waiting

    def submit(self, plan: Plan, submitter: str, request: SubmitRunRequest, files: Sequence[Noted]) -> Run:
        plan = parse_plan(plan.model_dump() | {"sites": self._roster(plan)})
        if sum(run.submitter == submitter for run in self.store.unfinished()) >= MAX_UNFINISHED:
            raise NeuroFedError(
                f"You have {MAX_UNFINISHED} runs in the queue, which is the limit. Wait, or cancel some."
            )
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
            attachments=[file.tensors.digest for file in files],
        )
        for index, file in enumerate(files):
            self.store.save_attachment(run.id, index, file)
        run.submitted_at.GetCurrentTime()
        self._audit.add(
            "submitted", by=submitter, run=run.id, plan=plan.model_dump(mode="json"), files=[*run.attachments]
        )
        self.store.save(run)
        self.advance()
        return run

    def cancel(self, run: Run) -> None:
        self._stop(run, run_pb2.RUN_STATUS_CANCELLED)
        self.advance()

    def drop_site(self, name: str) -> None:
        """End the runs that can never finish without this revoked site."""
        members = {site.name for site in self._sites.describe()}
        for run in self.store.unfinished():
            plan = parse_plan(run.plan)
            enough = plan.min_sites and len(members.intersection(plan.training_sites)) >= plan.min_sites
            if name in run.sites and (not enough or any(arm.site == name for arm in arms_of(plan))):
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
        """While the state folder is full or damaged, go back to the last committed round again and again."""
        run_id = federation.run.id
        while True:
            try:
                self._end(*await self._outcome(federation))
                break
            except (OSError, sqlite3.Error, DamagedError) as error:
                trouble = "The coordinator cannot write to its state folder. Ask its operator to check the disk."
                trouble = str(error) if isinstance(error, DamagedError) else trouble
                if trouble != self.trouble(self.store.find(run_id)):
                    log.error("Run %s waits, and loses nothing: %s", run_id, error, extra={"run": run_id})
                self._trouble = trouble, rounds_done(self.store.find(run_id))
            await asyncio.sleep(_MEND_SECONDS)
            federation = self.federation = Federation(self.store.find(run_id), self._sites, self._spools)
        self.advance()

    async def _outcome(self, federation: Federation) -> tuple[Run, run_pb2.RunStatus.ValueType, str]:
        run = federation.run
        try:
            run.status = run_pb2.RUN_STATUS_RUNNING
            self.store.save(run)
            await workflow.train(federation, self.store)
            return run, run_pb2.RUN_STATUS_COMPLETED, ""
        except (OSError, sqlite3.Error, DamagedError):
            raise
        except NeuroFedError as error:
            message = str(error)
        except Exception:
            log.exception("Run %s met an unexpected error.", run.id)
            message = "The coordinator met an unexpected error. Its log has the detail."
        # A failure must record the last round that was committed, not the one in hand.
        return self.store.find(run.id), run_pb2.RUN_STATUS_FAILED, message

    def _stop(self, run: Run, status: run_pb2.RunStatus.ValueType, message: str = "") -> None:
        if has_ended(run):
            raise NeuroFedError(f"Run {run.id} has ended already. `neurofed fetch` gets what it left.")
        training = self._training if self.federation and self.federation.run.id == run.id else None
        self._end(run, status, message)
        if training:
            training.cancel()

    def _end(self, run: Run, status: run_pb2.RunStatus.ValueType, message: str) -> None:
        present = self.federation if self.federation and self.federation.run.id == run.id else None
        if present:
            empty_folder(self._spools)  # first, since the disk may be full
            run.audit_heads.update(dict(present.run.audit_heads))
        run.status, run.error = status, message
        run.ended_at.GetCurrentTime()
        self._audit.add(status_word(run), run=run.id, error=message, site_logs=dict(run.audit_heads))
        self.store.save(run)
        if present:
            self.federation, self._trouble = None, ("", 0)
            self._sites.wake()
        self.store.prune(run)
        log.info("Run %s %s. %s", run.id, status_word(run), message, extra={"run": run.id})
