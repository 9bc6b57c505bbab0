"""Whether the figures in a site's answer could be true."""

import re

from google.protobuf.message import Message

from neurofed_common.errors import NeuroFedError
from neurofed_common.plan import Plan
from neurofed_common.regions import ATLAS_NAME
from neurofed_common.steps import is_masked
from neurofed_common.v1.task_pb2 import Result, Task

_LARGEST = 1e100  # so that pooling cannot overflow
_SIGNED = {"mean", "label_mean", "prediction_mean", "covariance"}
_MAX_BYTES = 3 * 2**20
_MAX_KEY_BYTES = 2**10


class ImpossibleResultError(NeuroFedError):
    pass


def _check_numbers(message: Message) -> None:
    for field, content in message.ListFields():
        for value in content if field.is_repeated else [content]:
            if isinstance(value, Message):
                _check_numbers(value)
            elif isinstance(value, str):
                if not re.fullmatch(ATLAS_NAME, value):
                    raise ImpossibleResultError("an atlas's name is not letters and digits")
            elif not isinstance(value, bytes) and not (-_LARGEST if field.name in _SIGNED else 0) <= value <= _LARGEST:
                raise ImpossibleResultError(f'its "{field.name}" is {value}')


def check_result(plan: Plan, task: Task, result: Result) -> None:
    if result.ByteSize() > _MAX_BYTES:
        raise ImpossibleResultError("it is too large")
    _check_numbers(result)
    if task.HasField("survey") and not (result.atlases and all(atlas.regions for atlas in result.atlases)):
        raise ImpossibleResultError("it names no atlas")
    if result.key.ByteSize() > _MAX_KEY_BYTES:
        raise ImpossibleResultError("its key is too large")
    if task.HasField("masking"):
        return
    cohort, preparing = result.cohort, task.HasField("prepare")
    people = cohort.test if task.prepare.held_out else cohort.train
    training = task.HasField("train") and not is_masked(plan, task)
    if (preparing and not people.scans) or (training and not result.training.scans):
        raise ImpossibleResultError("it covers no scans")
    lists = [(plan.labels, [len(score.classes) for score in result.scores.labels])] if result.HasField("scores") else []
    if preparing:
        lists.append((plan.labels, [len(summary.class_scans) for summary in cohort.labels]))
        lists.append((plan.labels + plan.demographics, [len(summary.class_scans) for summary in cohort.columns]))
    for labels, classes in lists:
        if len(labels) != len(classes) or any(
            found not in (0, len(label.classes)) for label, found in zip(labels, classes, strict=True)
        ):
            raise ImpossibleResultError("it does not have the plan's labels and classes")
