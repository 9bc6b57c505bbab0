"""ControlService, as in protos/neurofed/v1/control.proto."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress

from neurofed_common.address import Address
from neurofed_common.audit import AuditLog
from neurofed_common.errors import NeuroFedError
from neurofed_common.identity import Role
from neurofed_common.plan import parse_plan
from neurofed_common.runs import has_ended, rounds_done
from neurofed_common.text import MAX_YAML_BYTES
from neurofed_common.transfer import ArrivingFiles, file_parts
from neurofed_common.v1 import control_pb2 as pb
from neurofed_common.v1.control_pb2_grpc import ControlServiceServicer
from neurofed_common.v1.run_pb2 import Fit, Run
from neurofed_common.weights import Noted
from neurofed_coordinator.members import DeniedError, Members
from neurofed_coordinator.run_queue import RunQueue
from neurofed_coordinator.services.gate import Context, Gate, caller
from neurofed_coordinator.sites import Sites

_ROLES = {pb.INVITED_ROLE_SITE: Role.SITE, pb.INVITED_ROLE_RESEARCHER: Role.RESEARCHER}
_WATCH_SECONDS = 0.2
_ROUNDS_PER_MESSAGE = 20  # with 1,000 sites, that is half of gRPC's limit on a message


class ControlService(ControlServiceServicer):
    def __init__(
        self, members: Members, queue: RunQueue, sites: Sites, gate: Gate, audit: AuditLog, public_address: Address
    ) -> None:
        self._members = members
        self._queue = queue
        self._sites = sites
        self._gate = gate
        self._audit = audit
        self._public_address = str(public_address)

    def _own_run(self, reference: str, context: Context) -> Run:
        name, role = caller(context)
        run = self._queue.store.find(reference, name)
        if role is not Role.OWNER and run.submitter != name:
            raise DeniedError(f'Run {run.id} belongs to "{run.submitter}". Ask them, or the federation\'s owner.')
        return run

    async def Invite(self, request: pb.InviteRequest, context: Context) -> pb.InviteResponse:
        if request.renew:
            return pb.InviteResponse(invitation=self._members.rekey(request.name, self._public_address))
        if request.role not in _ROLES:
            raise NeuroFedError("An invitation is for a site or a researcher.")
        invitation = self._members.invite(request.name, _ROLES[request.role], self._public_address)
        return pb.InviteResponse(invitation=invitation)

    async def Revoke(self, request: pb.RevokeRequest, context: Context) -> pb.RevokeResponse:
        self._members.revoke(request.name)
        self._gate.cut_off()
        self._queue.drop_site(request.name)
        return pb.RevokeResponse()

    async def ListSites(self, request: pb.ListSitesRequest, context: Context) -> pb.ListSitesResponse:
        return pb.ListSitesResponse(sites=self._sites.describe())

    async def SubmitRun(self, requests: AsyncIterator[pb.SubmitRunRequest], context: Context) -> pb.SubmitRunResponse:
        first = await anext(aiter(requests), pb.SubmitRunRequest())
        if len(first.plan) > MAX_YAML_BYTES:
            raise NeuroFedError(f"The plan is larger than the limit of {MAX_YAML_BYTES:,} bytes.")
        plan = parse_plan(first.plan)
        arriving = ArrivingFiles(len(plan.files))
        async for request in requests:
            arriving.add(request.file)
        if len(files := arriving.verified()) < len(plan.files):
            raise NeuroFedError(f"The plan names {plan.files[len(files)]}, which did not come with it.")
        for file in files:
            file.tensors.require_finite()
        return pb.SubmitRunResponse(run=self._queue.submit(plan, caller(context).name, first, files))

    async def ListRuns(self, request: pb.ListRunsRequest, context: Context) -> pb.ListRunsResponse:
        return pb.ListRunsResponse(
            runs=[
                Run(
                    id=run.id,
                    name=run.name,
                    submitter=run.submitter,
                    status=run.status,
                    fits=[Fit(planned_rounds=run.fits[0].planned_rounds, finished_rounds=run.fits[0].finished_rounds)],
                    submitted_at=run.submitted_at,
                )
                for run in self._queue.store.runs()
            ]
        )

    async def WatchRun(self, request: pb.WatchRunRequest, context: Context) -> AsyncIterator[pb.WatchRunResponse]:
        run_id, sent, previous = self._own_run(request.run, context).id, request.after_round, None
        while True:
            run = self._queue.store.find(run_id)
            news = pb.WatchRunResponse(
                run=run,
                rounds=self._queue.store.rounds(run_id, after=sent, limit=_ROUNDS_PER_MESSAGE),
                waiting_for=self._queue.waiting_for(run),
                trouble=self._queue.trouble(run),
                eta_seconds=self._queue.eta_seconds(run),
            )
            if news != previous:
                yield news
            sent, previous = sent + len(news.rounds), news
            if sent >= rounds_done(run):
                if has_ended(run):
                    return
                await asyncio.sleep(_WATCH_SECONDS)

    async def CancelRun(self, request: pb.CancelRunRequest, context: Context) -> pb.CancelRunResponse:
        if not request.run:
            raise NeuroFedError("Name the run to cancel. `neurofed runs` lists them.")
        run = self._own_run(request.run, context)
        self._audit.add("asked to cancel", by=caller(context).name, run=run.id)
        self._queue.cancel(run)
        return pb.CancelRunResponse(run=run)

    async def FetchRun(self, request: pb.FetchRunRequest, context: Context) -> AsyncIterator[pb.FetchRunResponse]:
        # All is read before the first yield, since training may go on and delete this checkpoint.
        run = self._own_run(request.run, context)
        store, files = self._queue.store, []
        if rounds := store.rounds(run.id):
            files = [store.load_attachment(run.id, index) for index in range(len(run.attachments))]
            files.append(Noted(store.load_checkpoint(run.id, 0, run.fits[0].best_round), {}))
            with suppress(OSError):  # a full disk must not keep a researcher from the model
                self._audit.add("fetched", by=caller(context).name, run=run.id, model=files[-1].tensors.digest)
        yield pb.FetchRunResponse(run=run)
        for finished in rounds:
            yield pb.FetchRunResponse(round=finished)
        for part in file_parts(files):
            yield pb.FetchRunResponse(file=part)
