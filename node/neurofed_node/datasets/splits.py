"""The site's split of its people. It is drawn from a secret, recorded, and never redrawn."""

import hmac
import secrets
from collections.abc import Collection
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from neurofed_common.errors import NeuroFedError, require_format
from neurofed_common.files import write_private

Part = Literal["train", "validation", "test"]

TEST_SHARE = 0.20
VALIDATION_SHARE = 0.15
FORMAT = 1


class _Record(BaseModel):
    format: int = FORMAT
    secret: str
    people: dict[str, Part] = {}


def split(
    people: Collection[str], path: Path, min_subjects: int, seed: int | None = None, *, record_it: bool = True
) -> dict[str, Part]:
    """Each person's part. It depends on the secret and the person, not on the plan or on who else is there.

    One exception: where chance leaves too few validation people to release a score, the next in line
    among the newcomers make up the number, if at least twice as many remain to train on.
    """
    try:
        record = _Record.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        record = _Record(secret=secrets.token_hex(32) if seed is None else f"seed {seed}")
    except ValidationError:
        raise NeuroFedError(
            f"{path} is damaged. Restore it from a backup: a new split would mix test and training people."
        ) from None
    require_format(path, record.format, FORMAT)

    def draw(person: str) -> float:
        return int.from_bytes(hmac.digest(record.secret.encode(), person.encode(), "sha256")[:8]) / 2**64

    newcomers = sorted(set(people) - record.people.keys(), key=draw)
    for person in newcomers:
        lot = draw(person)
        record.people[person] = (
            "test" if lot < TEST_SHARE else "validation" if lot < TEST_SHARE + VALIDATION_SHARE else "train"
        )
    parts = [record.people[person] for person in people]
    short = min_subjects - parts.count("validation")
    if short > 0 and parts.count("train") - short >= 2 * min_subjects:
        for person in [person for person in newcomers if record.people[person] == "train"][:short]:
            record.people[person] = "validation"
    if newcomers and record_it:
        write_private(path, record.model_dump_json(indent=1).encode())
    return {person: record.people[person] for person in people}


def recorded_people(path: Path) -> list[str]:
    return list(_Record.model_validate_json(path.read_bytes()).people) if path.exists() else []


def forget(path: Path, people: Collection[str]) -> None:
    if path.exists():
        record = _Record.model_validate_json(path.read_bytes())
        record.people = {person: part for person, part in record.people.items() if person not in people}
        write_private(path, record.model_dump_json(indent=1).encode())
