"""One task sent to some sites, and the checks that each answer must pass."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from blake3 import blake3

from neurofed_common.errors import NeuroFedError, SiteError, explain
from neurofed_common.plan import Plan
from neurofed_common.runs import rounds_done
from neurofed_common.steps import step_id
from neurofed_common.tensors import Layout, TensorError, Tensors
from neurofed_common.transfer import DigestError, Spool
from neurofed_common.v1 import node_pb2, task_pb2
from neurofed_common.v1.node_pb2 import Assignment, Receipt
from neurofed_common.v1.run_pb2 import Run
from neurofed_common.v1.task_pb2 import Failure, Result, Task
from neurofed_common.v1.tensors_pb2 import Manifest
from neurofed_coordinator.figures import ImpossibleResultError, check_result
from neurofed_coordinator.sites import Sites

log = logging.getLogger(__name__)

DIGEST_ATTEMPTS = 3  # a bad digest can be a fault of the disk or the link; any other fault would only repeat
_LOOK_SECONDS = 0.1  # between looks for lost and late sites
_STEWARDS = {task_pb2.FAILURE_AWAITING_APPROVAL, task_pb2.FAILURE_PAUSED, task_pb2.FAILURE_POLICY_UNREADABLE}
_MACHINES = {task_pb2.FAILURE_DISK, task_pb2.FAILURE_OUT_OF_MEMORY, task_pb2.FAILURE_WORKER_CRASHED}


@dataclass(frozen=True)
class Quorum:
    """So many answers from among these sites are enough, once the rest are lost or late."""

    needed: int
    among: Collection[str]
    deadline: float = math.inf  # in seconds


@dataclass(frozen=True)
class Wanted:
    """Whose tensors a step takes, and what they must be like."""

    senders: Collection[str] = ()
    layout: Layout | None = None
    check: Callable[[str, Tensors], None] = lambda _, update: update.require_finite()


@dataclass(frozen=True)
class Shortcut:
    """The changes that turn the model whose digest is `base` into the one whose digest is `target`."""

    base: str
    target: str
    changes: Tensors


@dataclass
class _Upload:
    result: Result
    spool: Spool


class Step:
    """Open until enough sites have answered, or too many have failed."""

    def __init__(
        self,
        run: Run,
        plan: Plan,
        tasks: Mapping[str, Task],
        model: Tensors | None,
        wanted: Wanted,
        quorum: Quorum,
        sites: Sites,
        spools: Path,
        shortcut: Shortcut | None,
    ) -> None:
        self.run = run
        self._model = model
        self._shortcut = shortcut if shortcut and model and shortcut.target == model.digest else None
        self.ids = {site: step_id(run.id, task, model.digest if model else "") for site, task in tasks.items()}
        self.waiting_for = set(tasks)
        self.results: dict[str, Result] = {}
        self.troubles: dict[str, Failure.ValueType] = {}  # of each site that has not answered, or never will
        self._plan, self._tasks, self._wanted, self._quorum = plan, tasks, wanted, quorum
        self._sites = sites
        self._spools = spools
        self._uploads: dict[str, _Upload] = {}
        self._bad_digests = dict.fromkeys(tasks, 0)
        self._failure: Exception | None = None
        self._closed = asyncio.Event()

    def assignment(self, site: str) -> Assignment:
        way = self._shortcut
        return Assignment(
            step_id=self.ids[site],
            plan=self.run.plan,
            task=self._tasks[site],
            model=self._model.manifest if self._model else None,
            submitter=self.run.submitter,
            attachments=self.run.attachments,
            shortcut=node_pb2.Shortcut(base=way.base, changes=way.changes.digest) if way else None,
        )

    def download(self, digest: str) -> Tensors | None:
        offered = self._model, self._shortcut.changes if self._shortcut else None
        return next((tensors for tensors in offered if tensors and tensors.digest == digest), None)

    async def finished(self) -> None:
        deadline, partial = time.monotonic() + self._quorum.deadline, self._quorum.needed < len(self._tasks)
        while self.waiting_for:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._closed.wait(), _LOOK_SECONDS if partial else None)
            lost = {site for site in self.waiting_for if site in self.troubles or self._sites.is_lost(site)}
            if self._is_quorate(self.results) and (lost == self.waiting_for or time.monotonic() > deadline):
                for site in self.waiting_for:
                    late = site in self._sites.attending and not self._sites.is_lost(site)
                    self.troubles.setdefault(site, task_pb2.FAILURE_LATE if late else task_pb2.FAILURE_OFFLINE)
                self.waiting_for.clear()
        if self._failure:
            raise self._failure

    def update(self, site: str) -> Spool:
        """A site's tensors, which are whole and checked once it has a result."""
        return self._uploads[site].spool

    def _is_quorate(self, sites: Collection[str]) -> bool:
        return sum(site in sites for site in self._quorum.among) >= self._quorum.needed

    def _settled(self, site: str) -> None:
        self.waiting_for.discard(site)
        if not self.waiting_for:
            self._closed.set()

    def _fail(self, failure: Exception) -> None:
        self._failure = self._failure or failure
        self.waiting_for.clear()
        self._closed.set()

    def _lose(self, site: str, failure: SiteError) -> None:
        self.troubles[site] = failure.code
        self._settled(site)
        if not self._is_quorate({*self.results, *self.waiting_for}):
            self._fail(failure)

    def _may_pass(self, code: Failure.ValueType) -> bool:
        """A machine that has done a round can do another, once someone mends it. In `local`, nobody would."""
        return code in _STEWARDS or (
            code in _MACHINES and rounds_done(self.run) > 0 and not self.run.HasField("split_seed")
        )

    def deliver(self, site: str, result: Result, manifest: Manifest) -> Receipt:
        if code := result.failure:
            if self.troubles.get(site) != code:
                log.info("%s", explain(site, code), extra={"run": self.run.id, "site": site})
            if self._may_pass(code):
                self.troubles[site] = code
                return Receipt(verdict=node_pb2.VERDICT_TRY_AGAIN)
            self._lose(site, SiteError(code, explain(site, code)))
            return Receipt(verdict=node_pb2.VERDICT_ACCEPTED)
        self.troubles.pop(site, None)
        try:
            if site not in self._wanted.senders:
                return self._accept(site, result)
            self._uploads[site] = _Upload(result, self._spool(site, manifest))
            return self._settle(site)
        except (NeuroFedError, OSError) as error:
            return self._refuse(site, error)

    def receive(self, site: str, offset: int, chunk: bytes) -> Receipt:
        """Take one chunk. The receipt says where the next must start, or what became of the update."""
        if site not in self._uploads:
            return Receipt(verdict=node_pb2.VERDICT_TRY_AGAIN)  # from Deliver, which a restart has forgotten
        try:
            spool = self._uploads[site].spool
            if offset == spool.offset:
                spool.append(chunk)
                self.run.bytes_up += len(chunk)
                self._sites.tallies[site].bytes_up += len(chunk)
            return self._settle(site)
        except (NeuroFedError, OSError) as error:
            return self._refuse(site, error)

    def _spool(self, site: str, manifest: Manifest) -> Spool:
        layout = Layout.from_manifest(manifest)
        (self._wanted.layout or layout).require_same(layout)
        # Named for its content, so that an upload carries on after the coordinator restarts.
        path = self._spools / blake3(f"{self.ids[site]} {site} {manifest.digest}".encode()).hexdigest(16)
        if earlier := self._uploads.get(site):
            if earlier.spool.path == path:
                return earlier.spool
            earlier.spool.path.unlink()
        return Spool(path, layout, manifest.digest)

    def _settle(self, site: str) -> Receipt:
        upload = self._uploads[site]
        if not upload.spool.whole:
            return Receipt(verdict=node_pb2.VERDICT_SEND_PAYLOAD, offset=upload.spool.offset)
        self._wanted.check(site, upload.spool.verified())
        return self._accept(site, upload.result)

    def _accept(self, site: str, result: Result) -> Receipt:
        result.DiscardUnknownFields()
        # After the tensors, since a refusal that names one says more.
        check_result(self._plan, self._tasks[site], result)
        self.results[site] = result
        self._settled(site)
        return Receipt(verdict=node_pb2.VERDICT_ACCEPTED)

    def _refuse(self, site: str, error: Exception) -> Receipt:
        if not isinstance(error, TensorError | ImpossibleResultError):  # the coordinator's own fault
            self._fail(error)
            return Receipt(verdict=node_pb2.VERDICT_NOT_WANTED)
        reason = f'The update from site "{site}" was refused: {error}.'
        log.warning("%s", reason, extra={"run": self.run.id, "site": site})
        self._sites.tallies[site].refused_updates += 1
        if isinstance(error, DigestError):
            self._bad_digests[site] += 1
            if self._bad_digests[site] < DIGEST_ATTEMPTS:
                return Receipt(verdict=node_pb2.VERDICT_SEND_PAYLOAD, offset=0)
        cure = "If training diverged, lower `training.learning_rate`; otherwise ask that site to read its log."
        self._lose(site, SiteError(task_pb2.FAILURE_UPDATE_REFUSED, f"{reason} The model is as it was before. {cure}"))
        return Receipt(verdict=node_pb2.VERDICT_REFUSED, reason=reason)
