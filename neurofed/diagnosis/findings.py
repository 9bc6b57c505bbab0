"""What the doctor found."""

from typing import Literal, Self

from pydantic import BaseModel, computed_field

Check = Literal["dns", "port", "proxy", "tls", "version", "clock", "certificate", "gpu", "disk", "steward"]


class Finding(BaseModel, frozen=True):
    check: Check
    status: Literal["ok", "warning", "fault"]
    code: str  # for programs: it stays when the words change
    message: str

    @classmethod
    def ok(cls, check: Check, message: str) -> Self:
        return cls(check=check, status="ok", code="ok", message=message)

    @classmethod
    def warning(cls, check: Check, code: str, message: str) -> Self:
        return cls(check=check, status="warning", code=code, message=message)

    @classmethod
    def fault(cls, check: Check, code: str, message: str) -> Self:
        return cls(check=check, status="fault", code=code, message=message)


class Blocked(Exception):
    """A fault that the later checks of the link cannot get past."""

    def __init__(self, check: Check, code: str, message: str) -> None:
        super().__init__(message)
        self.finding = Finding.fault(check, code, message)


class Diagnosis(BaseModel, frozen=True):
    findings: list[Finding]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def healthy(self) -> bool:
        return all(finding.status != "fault" for finding in self.findings)


def shown(text: str) -> str:
    """Words from a stranger on the network, made safe for a terminal."""
    return "".join(character if character.isprintable() else "?" for character in text[:200])
