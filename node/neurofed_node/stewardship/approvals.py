"""Plans that wait for the steward. An approval is of a digest, so it covers exactly what was shown."""

import json
from datetime import UTC, datetime
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, Self

from blake3 import blake3
from pydantic import BaseModel

from neurofed_common.errors import NeuroFedError, SiteError, require_format
from neurofed_common.files import write_private
from neurofed_common.networks import PLUGIN, PLUGIN_GROUP
from neurofed_common.plan import Plan
from neurofed_common.v1.node_pb2 import Assignment
from neurofed_common.v1.task_pb2 import FAILURE_AWAITING_APPROVAL, FAILURE_DECLINED, FAILURE_MODEL_NOT_INSTALLED

FORMAT = 1
_PROBES_KEPT = 20
Decision = Literal["waiting", "approved", "declined"]


class Code(BaseModel, frozen=True):
    """A plugin as it is installed here: every file of the package that holds it, and none that it imports."""

    entry_point: str
    places: tuple[Path, ...]
    digest: str

    @classmethod
    def of(cls, plan: Plan) -> Self | None:
        """None for a built-in model. Nothing of the plugin is run."""
        if not plan.model.startswith(PLUGIN):
            return None
        entry = next(iter(entry_points(group=PLUGIN_GROUP, name=plan.model.removeprefix(PLUGIN))), None)
        if not entry or not (spec := find_spec(entry.module.partition(".")[0])):
            raise SiteError(FAILURE_MODEL_NOT_INSTALLED, f"No package here offers {plan.model}. Install the lab's.")
        places, hasher = tuple(map(Path, spec.submodule_search_locations or [str(spec.origin)])), blake3()
        for place in places:
            for file in sorted(place.rglob("*")) if place.is_dir() else [place]:
                if file.is_file() and file.parent.name != "__pycache__":
                    hasher.update(f"{file.relative_to(place)} {blake3().update_mmap(file).hexdigest()}\n".encode())
        return cls(entry_point=entry.value, places=places, digest=hasher.hexdigest(16))


class Request(BaseModel, frozen=True):
    researcher: str
    plan: str  # as JSON
    files: tuple[str, ...]  # the digests of the maps and weights that the plan names
    code: Code | None
    reason: str  # why it waits
    cohort: str = ""  # a digest of who is in it, where that is the reason

    @classmethod
    def of(cls, assignment: Assignment, plan: Plan) -> Self:
        code, files = Code.of(plan), tuple(assignment.attachments)
        reason = "It runs a lab's own code." if code else "The site's policy has every plan approved."
        return cls(researcher=assignment.submitter, plan=assignment.plan, files=files, code=code, reason=reason)

    @property
    def digest(self) -> str:
        return blake3(self.model_dump_json().encode()).hexdigest(16)

    @property
    def is_probe(self) -> bool:
        """Whether its waiting has told its author something about who meets its conditions."""
        return bool(self.cohort and json.loads(self.plan).get("where"))


class Case(BaseModel, frozen=True):
    format: int = FORMAT
    request: Request
    run: str
    asked_at: datetime
    decision: Decision = "waiting"


class Approvals:
    def __init__(self, state: Path) -> None:
        self._folder = state / "approvals"

    def _file(self, request: Request) -> Path:
        return self._folder / f"{request.digest}.json"

    def _read(self, path: Path) -> Case:
        case = Case.model_validate_json(path.read_bytes())
        require_format(path, case.format, FORMAT)
        return case

    def cases(self) -> list[Case]:
        return sorted(map(self._read, self._folder.glob("[!.]*.json")), key=lambda case: case.asked_at)

    def require(self, request: Request, run: str) -> None:
        """Return only if the steward has approved this."""
        case = self._read(self._file(request)) if self._file(request).exists() else None
        if not case or case.run != run:
            decision = case.decision if case else "waiting"
            self.save(case := Case(request=request, run=run, asked_at=datetime.now(UTC), decision=decision))
        _require_approved(case)

    def require_all_of(self, run: str) -> None:
        """The steward may also decline, in mid-run, what was approved."""
        for case in self.cases():
            if case.run == run:
                _require_approved(case)

    def _waiting_but(self, run: str) -> list[Request]:
        return [case.request for case in self.cases() if case.decision == "waiting" and case.run != run]

    def has_undecided_conditions(self, run: str) -> bool:
        return any(request.is_probe for request in self._waiting_but(run))

    def forget_waiting_but(self, run: str) -> None:
        """The steward should see a probe even after its run was cancelled."""
        waiting = self._waiting_but(run)
        for request in set(waiting).difference([request for request in waiting if request.is_probe][-_PROBES_KEPT:]):
            self._file(request).unlink(missing_ok=True)

    def find(self, digest: str) -> Case:
        start = digest.strip().lower()
        found = [case for case in self.cases() if len(start) >= 8 and case.request.digest.startswith(start)]
        if len(found) != 1:
            raise NeuroFedError(
                f"No plan here has the digest {digest!r}. `neurofed approve` lists those that wait. "
                "Give eight or more of its characters."
            )
        return found[0]

    def save(self, case: Case) -> None:
        write_private(self._file(case.request), case.model_dump_json().encode())


def _require_approved(case: Case) -> None:
    if case.decision == "waiting":
        raise SiteError(
            FAILURE_AWAITING_APPROVAL, f"A plan waits for approval. {case.request.reason} `neurofed approve` shows it."
        )
    if case.decision == "declined":
        raise SiteError(FAILURE_DECLINED, f"Refused the plan {case.request.digest}, which the steward has declined.")
