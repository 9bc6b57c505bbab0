"""Lengths of time as people type them."""

import re
from typing import Any

_SECONDS = {"s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60, "h": 3600, "hour": 3600}
_SECONDS |= {"": 1, "d": 86_400, "day": 86_400}


def seconds(given: Any) -> Any:
    """Of text such as `90`, `10 min`, `1.5h` or `30 days`. Anything but text is passed on."""
    if not isinstance(given, str):
        return given
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([a-z]*?)(?:(?<=[a-z]{3})s)?", given.strip().lower())
    if not match or match[2] not in _SECONDS:
        raise ValueError(f"{given[:60]!r} is not a length of time. Write it as 90 s, 10 min, 2 h or 30 d.")
    return float(match[1]) * _SECONDS[match[2]]
