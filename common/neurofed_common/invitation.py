"""An invitation: one string that lets its holder have one key of their own certified."""

import base64
import os
import re
import zlib
from contextlib import suppress
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm

from neurofed_common.address import Address
from neurofed_common.errors import NeuroFedError, require_format
from neurofed_common.identity import FORMAT, Credential, Role, load_key
from neurofed_common.text import read_text

PREFIXES = {Role.SITE: "neurofed-site-", Role.RESEARCHER: "neurofed-researcher-"}
_MAX_BYTES = 16 * 1024


def write_invitation(invitee: Credential, role: Role) -> str:
    """The prefix lets the holder see a mix-up before using it. The coordinator's record sets the role."""
    packed = zlib.compress(invitee.model_dump_json().encode(), 9)
    return PREFIXES[role] + base64.urlsafe_b64encode(packed).decode().rstrip("=")


def _is_path(source: str | Path) -> bool:
    """An invitation is about a thousand characters long, and starts with its prefix unless it is damaged."""
    text = str(source)
    # Unlike Path.exists, this is false, not an error, for text that is too long to be a file's name.
    return os.path.exists(text) or (len(text) < 200 and not text.startswith(tuple(PREFIXES.values())))  # noqa: PTH110


def is_missing_file(source: str | Path) -> bool:
    return _is_path(source) and not os.path.exists(source)  # noqa: PTH110


def _is_sound(invitee: Credential) -> bool:
    authority = x509.load_pem_x509_certificate(invitee.authority.encode())
    for certificate in (authority, invitee.parsed):
        certificate.verify_directly_issued_by(authority)
    Address.parse(invitee.address)
    return invitee.identity.role is Role.INVITEE and invitee.parsed.public_key() == load_key(invitee.key).public_key()


def _text(source: str | Path) -> str:
    if is_missing_file(source):
        raise NeuroFedError(f"There is no file {source}. Give the invitation, or the path of a file that holds it.")
    text = read_text(Path(source), _MAX_BYTES) if _is_path(source) else str(source)
    # Mail programs wrap and quote long lines.
    return re.sub(r"""[\s>"']""", "", text)


def invited_role(source: str | Path) -> Role:
    return Role.RESEARCHER if _text(source).startswith(PREFIXES[Role.RESEARCHER]) else Role.SITE


def read_invitation(source: str | Path, role: Role) -> Credential:
    """The invitee's credential, from the invitation itself or from a file that holds it."""
    text = _text(source)
    if not text.startswith(PREFIXES[role]):
        if text.startswith(PREFIXES[Role.SITE]):
            raise NeuroFedError("This invitation is for a site. Give it to `neurofed node --invite`.")
        if text.startswith(PREFIXES[Role.RESEARCHER]):
            raise NeuroFedError("This invitation is for a researcher. Give it to `neurofed login`.")
        raise NeuroFedError(
            f"This is no invitation. Use the line from `neurofed invite`, which starts {PREFIXES[role]}"
        )
    with suppress(ValueError, TypeError, zlib.error, x509.InvalidVersion, InvalidSignature, UnsupportedAlgorithm):
        inflater = zlib.decompressobj()
        content = inflater.decompress(base64.urlsafe_b64decode(text.removeprefix(PREFIXES[role]) + "=="), _MAX_BYTES)
        if inflater.eof:  # so zlib has checked its checksum
            invitee = Credential.model_validate_json(content)
            require_format("The invitation", invitee.format, FORMAT)
            if _is_sound(invitee):
                return invitee
    raise NeuroFedError("The invitation is cut short or damaged. Copy all of it again.")
