"""HOST:PORT."""

import ipaddress
import re
from typing import NamedTuple, Self

from neurofed_common.errors import NeuroFedError


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"(?:([\w.-]+)|\[([0-9a-fA-F:.]+)\]):(\d{1,5})", text.strip())
        if not match or int(match[3]) > 65535:
            raise NeuroFedError(f"{text!r} is not an address. Write it as HOST:PORT, such as fed.example.org:7443.")
        return cls(match[1] or match[2], int(match[3]))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_wildcard(self) -> bool:
        return self.host in ("0.0.0.0", "::")

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"
