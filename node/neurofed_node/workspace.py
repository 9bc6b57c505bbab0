"""A node's files for the present run. They let it carry on after a restart, and go when the run ends."""

import shutil
from pathlib import Path

from blake3 import blake3
from google.protobuf.message import DecodeError

from neurofed_common.files import empty_folder, replacing
from neurofed_common.tensors import Layout, Tensors
from neurofed_common.v1.node_pb2 import Assignment, DeliverRequest


def _file_name(text: str) -> str:
    return blake3(text.encode()).hexdigest(16)  # no text from the wire becomes a path


class Workspace:
    def __init__(self, state: Path, run_id: str) -> None:
        self.folder = state / "runs" / _file_name(run_id)
        self._steps = self.folder / "steps"

    def create(self) -> None:
        self._steps.mkdir(parents=True, exist_ok=True)

    def delete_others(self) -> None:
        for folder in set(self.folder.parent.glob("*")) - {self.folder}:
            shutil.rmtree(folder)

    def model_file(self, digest: str) -> Path:
        return self._steps / f"{_file_name(digest)}.model"

    def model(self, assignment: Assignment) -> Tensors:
        return Tensors.from_file(Layout.from_manifest(assignment.model), self.model_file(assignment.model.digest))

    def key_file(self, step_id: str) -> Path:
        return self._steps / f"{_file_name(step_id)}.key"

    @property
    def halvings(self) -> int:
        """How often memory has run out in this run."""
        return len(list(self.folder.glob("halving-*")))

    def halve(self) -> None:
        (self.folder / f"halving-{self.halvings}").touch()

    def update_file(self, step_id: str) -> Path:
        return self._steps / f"{_file_name(step_id)}.update"

    def update(self, answer: DeliverRequest) -> Tensors:
        return Tensors.from_file(Layout.from_manifest(answer.tensors), self.update_file(answer.step_id))

    def remember(self, answer: DeliverRequest, update: Tensors | None) -> None:
        if update:
            with replacing(self.update_file(answer.step_id), sync=False) as draft:
                draft.write_bytes(update.payload.data)
        # Not synced: after a power cut `recall` notices the damage, and the step is done again.
        with replacing(self._steps / f"{_file_name(answer.step_id)}.answer", sync=False) as draft:
            draft.write_bytes(answer.SerializeToString())

    def recall(self, step_id: str) -> DeliverRequest | None:
        """The answer to a step that was done before, if it is intact."""
        try:
            answer = DeliverRequest.FromString((self._steps / f"{_file_name(step_id)}.answer").read_bytes())
            intact = not answer.HasField("tensors") or self.update(answer).digest == answer.tensors.digest
        except (FileNotFoundError, DecodeError, ValueError):
            return None
        return answer if intact and answer.step_id == step_id else None

    def begin_round(self, assignment: Assignment) -> None:
        """A new round means that the coordinator has committed the last, and will not ask about it again."""
        needed = assignment.model.digest, assignment.shortcut.base, assignment.shortcut.changes
        empty_folder(self._steps, keep=list(map(self.model_file, needed)))
