"""All that the coordinator holds of one run."""

from collections.abc import Iterable
from typing import NamedTuple, Self

from neurofed_common import extras
from neurofed_common.errors import NeuroFedError
from neurofed_common.model_card import ModelCard
from neurofed_common.plan import Plan, parse_plan
from neurofed_common.preprocessing import Prepared
from neurofed_common.runs import is_synthetic, status_word
from neurofed_common.transfer import ArrivingFiles
from neurofed_common.v1.control_pb2 import FetchRunResponse
from neurofed_common.v1.run_pb2 import Round, Run
from neurofed_common.weights import Noted


class Record(NamedTuple):
    run: Run
    plan: Plan
    rounds: list[Round]  # of every arm
    files: list[Noted]  # that the plan names
    model: Noted

    @classmethod
    def receive(cls, parts: Iterable[FetchRunResponse]) -> Self:
        run, rounds = next(parts := iter(parts)).run, []
        arriving = ArrivingFiles(len(run.attachments) + 1)
        for part in parts:
            if part.HasField("round"):
                rounds.append(part.round)
            else:
                arriving.add(part.file)
        if not rounds:
            raise NeuroFedError(
                f"Run {run.id} ({status_word(run)}) has no finished round to fetch. {run.error}".strip()
            )
        plan, (*files, (model, _)) = parse_plan(run.plan), arriving.verified()
        card = ModelCard.of(
            plan,
            run.scales,
            run.origin.sites,
            run=run.id,
            preprocessing=Prepared.of(run.cohorts[min(run.cohorts)].preprocessing),
            synthetic=is_synthetic(run),
            split_seed=run.split_seed if run.HasField("split_seed") else None,
        )
        whole = extras.without(files[-1].tensors).overlaid(model) if plan.transfer == "shallow" else model
        return cls(run, plan, rounds, files, Noted(whole, card.notes))

    @property
    def federated_rounds(self) -> list[Round]:
        return [finished for finished in self.rounds if not finished.arm]
