"""One task sent to some sites, and the checks that each answer must pass."""

import asyncio
import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from blake3 import blake3

from neurofed_common.errors import NeuroFedError, explain
from neurofed_common.plan import Plan
from neurofed_common.tensors import Layout, TensorError, Tensors
from neurofed_common.transfer import DigestError, Spool
from neurofed_common.v1 import node_pb2
from neurofed_common.v1.node_pb2 import Assignment, Receipt
from neurofed_common.v1.run_pb2 import Run
from neurofed_common.v1.task_pb2 import Result, Task
from neurofed_common.v1.tensors_pb2 import Manifest
from neurofed_coordinator.figures import ImpossibleResultError, check_result
from neurofed_coordinator.sites import Sites

log = logging.getLogger(__name__)

DIGEST_ATTEMPTS = 3  # a bad digest can be a fault of the disk or the link; any other fault would only repeat


@dataclass
class _Upload:
    result: Result
    spool: Spool


class Step:
    """Open until every site has answered, or one has failed."""

    def __init__(
        self,
        run: Run,
        plan: Plan,
        tasks: Mapping[str, Task],
        model: Tensors | None,
        senders: Collection[str],
        sites: Sites,
        spools: Path,
    ) -> None:
        """Only the `senders` are asked for their tensors."""
        self.run = run
        self.model = model
        self.waiting_for = set(tasks)
        self._plan, self._tasks, self._senders = plan, tasks, senders
        self.results: dict[str, Result] = {}
        self._sites = sites
        self._spools = spools
        self._uploads: dict[str, _Upload] = {}
        self._bad_digests = dict.fromkeys(self.waiting_for, 0)
        self._failure: Exception | None = None
        self._closed = asyncio.Event()

    def id(self, site: str) -> str:
        identity = (
            self.run.id.encode()
            + self._tasks[site].SerializeToString()
            + (self.model.digest if self.model else "").encode()
        )
        return blake3(identity).hexdigest(16)

    def assignment(self, site: str) -> Assignment:
        model = self.model.manifest if self.model else None
        return Assignment(step_id=self.id(site), plan=self.run.plan, task=self._tasks[site], model=model)

    async def finished(self) -> None:
        await self._closed.wait()
        if self._failure:
            raise self._failure

    def update(self, site: str) -> Spool:
        """A site's tensors, which are whole and checked once the step has finished."""
        return self._uploads[site].spool

    def _fail(self, failure: Exception) -> None:
        self._failure = self._failure or failure
        self.waiting_for.clear()
        self._closed.set()

    def deliver(self, site: str, result: Result, manifest: Manifest) -> Receipt:
        if result.failure:
            self._fail(NeuroFedError(explain(site, result.failure)))
            return Receipt(verdict=node_pb2.VERDICT_ACCEPTED)
        try:
            if site not in self._senders:
                return self._accept(site, result)
            self._uploads[site] = _Upload(result, self._spool(site, manifest))
            return self._settle(site)
        except (NeuroFedError, OSError) as error:
            return self._refuse(site, error)

    def receive(self, site: str, offset: int, chunk: bytes) -> Receipt:
        """Take one chunk. The receipt says where the next must start, or what became of the update."""
        if site not in self._uploads:
            return Receipt(verdict=node_pb2.VERDICT_NOT_WANTED)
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
        if self.model and manifest.tensors == self.model.manifest.tensors:
            layout = self.model.layout
        else:
            layout = Layout.from_manifest(manifest)
            if self.model and not self._tasks[site].HasField("initialise"):
                self.model.layout.require_same(layout)
        # Named for its content, so that an upload carries on after the coordinator restarts.
        path = self._spools / blake3(f"{self.id(site)} {site} {manifest.digest}".encode()).hexdigest(16)
        if earlier := self._uploads.get(site):
            if earlier.spool.path == path:
                return earlier.spool
            earlier.spool.path.unlink()
        return Spool(path, layout, manifest.digest)

    def _settle(self, site: str) -> Receipt:
        upload = self._uploads[site]
        if not upload.spool.whole:
            return Receipt(verdict=node_pb2.VERDICT_SEND_PAYLOAD, offset=upload.spool.offset)
        upload.spool.verified().require_finite()
        return self._accept(site, upload.result)

    def _accept(self, site: str, result: Result) -> Receipt:
        result.DiscardUnknownFields()
        # After the tensors, since a refusal that names one says more.
        check_result(self._plan, self._tasks[site], result)
        self.results[site] = result
        self.waiting_for.remove(site)
        if not self.waiting_for:
            self._closed.set()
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
        self._fail(NeuroFedError(f"{reason} The model is as it was before. {cure}"))
        return Receipt(verdict=node_pb2.VERDICT_REFUSED, reason=reason)
