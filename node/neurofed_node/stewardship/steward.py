"""The checks that stand between the coordinator's orders and the site's data."""

from pathlib import Path
from typing import Any

from google.protobuf.json_format import MessageToDict

from neurofed_common.audit import AuditLog
from neurofed_common.errors import SiteError
from neurofed_common.files import stamp
from neurofed_common.steps import is_masked, plan_of, step_id
from neurofed_common.tensors import Layout
from neurofed_common.v1.node_pb2 import Assignment, AttendResponse, DeliverRequest
from neurofed_common.v1.task_pb2 import FAILURE_DISK, FAILURE_PAUSED, FAILURE_WITHDRAWAL
from neurofed_node.settings import SiteSettings
from neurofed_node.stewardship import withdrawals
from neurofed_node.stewardship.approvals import Approvals, Request
from neurofed_node.stewardship.policy import Policy
from neurofed_node.stewardship.queries import refusal

PAUSE_FILE = "paused"


class Steward:
    def __init__(self, site: SiteSettings, name: str) -> None:
        self.audit = AuditLog(site.state)
        self.approvals = Approvals(site.state)
        self._site, self._name = site, name
        self._logged = b"", ""
        self._logged_policy = None if site.policy else Policy()
        self._none_withdrawn: object = None

    @property
    def paused(self) -> bool:
        return (self._site.state / PAUSE_FILE).exists()

    def permit(self, order: AttendResponse, folder: Path) -> Policy:
        """Raise unless this may be done and answered, as things stand now. `folder` is the run's."""
        if self.paused:
            raise SiteError(FAILURE_PAUSED, "The node is paused. `neurofed resume` lets it go on.")
        assignment, policy = order.assignment, Policy.load(self._site.policy)
        if policy != self._logged_policy:
            self.audit.add("policy", terms=policy.model_dump_json(exclude_defaults=True))
            self._logged_policy = policy
        plan, task, digest = plan_of(assignment), assignment.task, assignment.model.digest
        if assignment.step_id != step_id(order.run_id, task, digest):
            raise refusal("its id is not the digest of what it asks")
        if task.HasField("masking") and not is_masked(plan, task):
            raise refusal("it has masks, and its plan has none")
        if task.HasField("initialise") and digest and (not plan.init or [digest] != assignment.attachments[-1:]):
            raise refusal("its weights are not those that came with the plan")
        if not self._site.unattended and (
            self._name not in (plan.sites or ())
            or (task.HasField("train") and self._name in plan.test_sites)
            or (task.HasField("prepare") and task.prepare.held_out != (self._name in plan.test_sites))
        ):
            raise refusal("the plan does not give this site that part")
        policy.require_allows(plan, self._name, assignment.submitter)
        if assignment.HasField("model"):
            policy.require_small_enough(Layout.from_manifest(assignment.model).nbytes)
        self._require_nobody_withdrawn(folder)
        if not self._site.unattended:
            self.approvals.require_all_of(order.run_id)
            if (request := Request.of(assignment, plan)).code or policy.approve == "always":
                self.approvals.require(request, order.run_id)
        return policy

    def _require_nobody_withdrawn(self, folder: Path) -> None:
        people = withdrawals.withdrawn(self._site.state)
        if people and (now := (people, stamp(folder / "cohort.json"), folder)) != self._none_withdrawn:
            if withdrawals.erase_from_run(folder, people):
                withdrawals.erase(self._site, people)  # the worker may have made new copies meanwhile
                raise SiteError(FAILURE_WITHDRAWAL, "Left the run, since someone in its cohort has withdrawn.")
            self._none_withdrawn = now

    def record(self, run_id: str, assignment: Assignment, answer: DeliverRequest) -> str:
        """Log an answer before it leaves, and return the log's head. One that is sent again is logged once."""
        if (content := answer.SerializeToString()) != self._logged[0]:
            task, kind = assignment.task, assignment.task.WhichOneof("kind") or "unknown"
            facts: dict[str, Any] = {"run": run_id[:100], "researcher": assignment.submitter[:100], "task": kind}
            if kind in ("survey", "prepare"):
                facts["plan"] = assignment.plan[: 2**16]
            facts |= {"arm": task.arm, "round": task.train.round or task.validate.round}
            facts["said"] = MessageToDict(answer.result, preserving_proto_field_name=True)
            if answer.HasField("tensors"):
                size = Layout.from_manifest(answer.tensors).nbytes
                facts["tensors"] = {"bytes": size, "digest": answer.tensors.digest, "masked": task.HasField("masking")}
            try:
                self._logged = content, self.audit.add("sent", **facts)
            except OSError:
                if answer.result.failure != FAILURE_DISK:  # the one thing that leaves unlogged
                    raise
        return self._logged[1]
