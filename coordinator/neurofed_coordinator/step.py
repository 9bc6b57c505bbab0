"""One task sent to some sites, and the checks that each answer must pass."""

import asyncio
import logging
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from blake3 import blake3
from google.protobuf.message import Message

from neurofed_common.errors import NeuroFedError, explain
from neurofed_common.tensors import Layout, TensorError, Tensors
from neurofed_common.transfer import DigestError, Spool
from neurofed_common.v1 import node_pb2
from neurofed_common.v1.node_pb2 import Assignment, Receipt
from neurofed_common.v1.run_pb2 import Run
from neurofed_common.v1.task_pb2 import Result, Task
from neurofed_common.v1.tensors_pb2 import Manifest
from neurofed_coordinator.sites import Sites

log = logging.getLogger(__name__)

DIGEST_ATTEMPTS = 3  # a bad digest can be a fault of the disk or the link; any other fault would only repeat
_LARGEST_FIGURE = 1e100  # so that pooling cannot overflow
_SIGNED_FIGURES = {"mean", "label_mean", "prediction_mean", "covariance"}


class _ImpossibleResultError(NeuroFedError):
    pass


def _check_figures(message: Message) -> None:
    for field, value in message.ListFields():
        if isinstance(value, Message):
            _check_figures(value)
        elif not (-_LARGEST_FIGURE if field.name in _SIGNED_FIGURES else 0) <= value <= _LARGEST_FIGURE:
            raise _ImpossibleResultError(f'its "{field.name}" is {value}')


def _check_result(task: Task, result: Result) -> None:
    _check_figures(result)
    if (
        (task.HasField("prepare") and not result.cohort.train.scans)
        or (task.HasField("train") and not result.training.scans)
        or (result.HasField("score") and not result.score.count.scans)
    ):
        raise _ImpossibleResultError("it covers no scans")


@dataclass
class _Upload:
    result: Result
    spool: Spool


class Step:
    """Open until every site has answered, or one has failed."""

    def __init__(
        self, run: Run, task: Task, model: Tensors | None, names: Iterable[str], sites: Sites, spools: Path | None
    ) -> None:
        """`spools` is where updates go, if the task returns tensors."""
        identity = run.id.encode() + task.SerializeToString() + (model.digest if model else "").encode()
        self.id = blake3(identity).hexdigest(16)
        self.run = run
        self.model = model
        self.assignment = Assignment(step_id=self.id, plan=run.plan, task=task, model=model.manifest if model else None)
        self.waiting_for = set(names)
        self.results: dict[str, Result] = {}
        self._sites = sites
        self._spools = spools
        self._uploads: dict[str, _Upload] = {}
        self._bad_digests = dict.fromkeys(self.waiting_for, 0)
        self._failure: Exception | None = None
        self._closed = asyncio.Event()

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
            if self._spools is None:
                return self._accept(site, result)
            self._uploads[site] = _Upload(result, self._spool(site, manifest, self._spools))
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

    def _spool(self, site: str, manifest: Manifest, folder: Path) -> Spool:
        if self.model and manifest.tensors == self.model.manifest.tensors:
            layout = self.model.layout
        else:
            layout = Layout.from_manifest(manifest)
            if self.model:
                self.model.layout.require_same(layout)
        # Named for its content, so that an upload carries on after the coordinator restarts.
        path = folder / blake3(f"{self.id} {site} {manifest.digest}".encode()).hexdigest(16)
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
        _check_result(self.assignment.task, result)  # after the tensors, since a refusal that names one says more
        self.results[site] = result
        self.waiting_for.remove(site)
        if not self.waiting_for:
            self._closed.set()
        return Receipt(verdict=node_pb2.VERDICT_ACCEPTED)

    def _refuse(self, site: str, error: Exception) -> Receipt:
        if not isinstance(error, TensorError | _ImpossibleResultError):  # the coordinator's own fault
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
