"""A seeded mutation fuzzer for the parsers that take other people's bytes.

A parser may accept its input, or raise NeuroFedError. Whatever it accepts must be usable. An input that draws a
new kind of refusal is kept and mutated further, which leads the search past the first checks.
"""

import base64
import json
import random
import re
import signal
import struct
import tracemalloc
import zlib
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from google.protobuf.message import DecodeError

from neurofed_common.address import Address
from neurofed_common.arms import arms_of
from neurofed_common.errors import NeuroFedError
from neurofed_common.identity import Credential, Identity, Role, certificate_pem, key_pem, load_key
from neurofed_common.invitation import PREFIXES, read_invitation, write_invitation
from neurofed_common.plan import load_plan, parse_plan
from neurofed_common.tensors import MAX_PAYLOAD_BYTES, Layout, Tensors
from neurofed_common.transfer import ArrivingFiles, Spool, file_parts
from neurofed_common.v1.tensors_pb2 import FilePart, Manifest
from neurofed_common.weights import Noted, load_weights, save_weights

MAX_INPUT_BYTES = 2**17
MAX_CPU_SECONDS = 20  # beyond which an input counts as a hang
MAX_ALLOCATED_BYTES = 2**27

_LENGTH = struct.Struct("<H")
_TOKENS = [
    *(b"\0", b"\xff", b"\x80", b"\xff" * 9 + b"\x01", b"\xff\xfe", b"\xef\xbb\xbf", "\u202e".encode(), b"__metadata__"),
    *rb"""[ ] { } " ' , : # | > ? & * ! % \ &a *a !!set <<: ~ ~nobody-here/ ../ \0 \ud800 \u0000 \UFFFFFFFF""".split(),
    *b"null true 0 -1 1e999 nan .inf [] {} 99999999999999999999".split(),
    *(b"\n", b"\n  ", b"\t", b": ", b"- ", b"---\n", b"%YAML 1."),
]
_PLANS = [
    """name: brain-age
input: {modality: [T1w, FLAIR], voxel_mm: 2, shape: [91, 91, 91]}
label: [age, group]
classes: {group: [control|HC, patient]}
model: densenet121
rounds: 100
sites: &all [a, b]
test_sites: [b]
where: {age: {min: 30, max: 65}, site: *all}
init: "earlier/model.safetensors"
compare: [single, fine-tuned]
training:
  learning_rate: 1e-3
  epochs: 2
""",
    "name: edges\ninput: {modality: connectome, atlas: cc200, maps: [ho.map]}\nlabel: age\nmodel: ridge\n",
    "name: 'x'\ninput:\n  modality: T1w\nlabel: sex\nclasses: [F, M]\nmodel: plugin:own\nprotocol: flightcase\n",
]


def mutate(rng, data, others):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 3, 8])):
        start = rng.randint(0, len(data))
        span = slice(start, start + rng.choice([0, 1, 1, 2, 4, 16, 200]))
        match rng.randrange(20):
            case 0:
                del data[start:]
            case 1:
                data[span] = (data[span] or rng.choice(_TOKENS)) * rng.choice([2, 10, 300] * 5 + [20_000])
            case 2 | 3:
                del data[span]
            case 4 | 5 | 6:
                other = rng.choice(others)
                data[span] = other[(at := rng.randint(0, len(other))) : at + rng.choice([4, 16, 200])]
            case 7 | 8 | 9 | 10:
                data[span] = rng.choice(_TOKENS)
            case 11 | 12 | 13 if words := list(re.finditer(rb"[\w.]+", bytes(data[:4096]))):
                data[slice(*rng.choice(words).span())] = rng.choice([*_TOKENS, rng.choice(words)[0]])
            case 14 | 15:
                data[span] = rng.randbytes(len(data[span]))
            case _ if start < len(data):
                data[start] ^= 1 << rng.randrange(8)
        del data[MAX_INPUT_BYTES:]
    return bytes(data)


def _model():
    return Tensors.pack({"weight": np.ones((2, 3), "f4"), "count": np.array(7), "half": np.zeros(5, "f2")})


def _framed(messages):
    return b"".join(_LENGTH.pack(message.ByteSize()) + message.SerializeToString() for message in messages)


def _parts(data):
    while len(data) >= _LENGTH.size:
        end = _LENGTH.size + _LENGTH.unpack_from(data)[0]
        yield FilePart.FromString(data[_LENGTH.size : end])
        data = data[end:]


def _file_seeds(_):
    return [_framed(file_parts([Noted(_model(), {"kind": "map", "regions": [1, 2]})] * count)) for count in (1, 2)]


def take_manifest(data, folder):
    manifest = Manifest.FromString(data)
    layout = Layout.from_manifest(manifest)
    assert 0 < layout.nbytes <= MAX_PAYLOAD_BYTES
    assert Layout.from_manifest(layout.manifest(manifest.digest)) == layout
    if layout.nbytes < 2**20:
        save_weights(folder / "model", Tensors(layout, np.zeros(layout.nbytes, np.uint8)), sync=False)
        try:
            assert load_weights(folder / "model").tensors.layout == layout
        except NeuroFedError as error:
            raise AssertionError("it was stored, and cannot be read") from error


def take_files(data, _):
    arriving = ArrivingFiles(most=2)
    for part in _parts(data):
        arriving.add(part)
    assert all(tensors.digest == _model().digest for tensors, _ in arriving.verified())


def take_chunks(data, folder):
    (folder / "spool").unlink(missing_ok=True)
    first, *rest = list(_parts(data)) or [FilePart()]
    spool = Spool(folder / "spool", Layout.from_manifest(first.header.manifest), first.header.manifest.digest)
    for part in rest:
        spool.append(part.chunk)
    assert spool.verified().digest == _model().digest


@cache
def invitee():
    """The same every time, so that a seed repeats. It is its own CA."""
    key, name = ec.derive_private_key(7, ec.SECP256R1()), Identity("a", Role.INVITEE).subject()
    dates = datetime(2000, 1, 1, tzinfo=UTC), datetime(2001, 1, 1, tzinfo=UTC)
    draft = x509.CertificateBuilder(name, name, key.public_key(), 1, *dates)
    pem = certificate_pem(draft.sign(key, hashes.SHA256(), ecdsa_deterministic=True))
    return Credential(address="localhost:7443", authority=pem, certificate=pem, key=key_pem(key))


def use_invitation(source):
    found = read_invitation(source, Role.SITE)
    assert found.identity == invitee().identity
    assert found.parsed.public_key() == load_key(found.key).public_key()
    assert found.parsed.not_valid_after_utc == invitee().parsed.not_valid_after_utc
    assert 0 <= Address.parse(found.address).port < 2**16


def take_invitation(data, folder):
    (folder / "invitation").write_bytes(data)
    with suppress(NeuroFedError):
        use_invitation(folder / "invitation")
    use_invitation(data.decode(errors="surrogateescape"))  # as a command line would give it


def take_invitation_content(data, _):
    """Packed after the mutation, since zlib's checksum would otherwise stop nearly every one."""
    use_invitation(PREFIXES[Role.SITE] + base64.urlsafe_b64encode(zlib.compress(data)).decode())


def use_plan(plan):
    assert arms_of(parse_plan(plan.model_dump_json()))


def take_plan_file(data, folder):
    (folder / "plan.yaml").write_bytes(data)
    use_plan(load_plan(folder / "plan.yaml"))


def _plan_json_seeds(folder):
    for text in _PLANS:
        (folder / "plan.yaml").write_text(text)
        yield json.dumps(load_plan(folder / "plan.yaml").with_files(lambda _: "file").model_dump(mode="json")).encode()


class Target(NamedTuple):
    take: Callable[[bytes, Path], None]
    seeds: Callable


TARGETS = {
    "manifest": Target(take_manifest, lambda _: [_model().manifest.SerializeToString()]),
    "file-parts": Target(take_files, _file_seeds),
    "chunks": Target(take_chunks, lambda folder: _file_seeds(folder)[:1]),
    "invitation": Target(take_invitation, lambda _: [write_invitation(invitee(), Role.SITE).encode()]),
    "invitation-content": Target(take_invitation_content, lambda _: [invitee().model_dump_json().encode()]),
    "plan-file": Target(take_plan_file, lambda _: [text.encode() for text in _PLANS]),
    "plan-json": Target(lambda data, _: use_plan(parse_plan(data.decode(errors="replace"))), _plan_json_seeds),
}


class Hang(BaseException):
    """Not an Exception, so that no parser catches it."""


def _hang(*_):
    raise Hang


def outcome(take, data, folder):
    """The kind of refusal, or "accepted". A crash, a hang or a large allocation raises."""
    previous = signal.signal(signal.SIGVTALRM, _hang)
    signal.setitimer(signal.ITIMER_VIRTUAL, MAX_CPU_SECONDS)
    tracemalloc.start()
    try:
        take(data, folder)
        kind = "accepted"
    except (NeuroFedError, DecodeError) as error:  # gRPC refuses what protobuf cannot decode
        kind = re.sub(r"""(?s)".*"|'.*'|\d+|There is no file.*""", "", str(error).replace(str(folder), ""))[:80]
    finally:
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
    if peak > MAX_ALLOCATED_BYTES:
        raise MemoryError(f"{len(data):,} bytes of input took {peak:,} bytes")
    return kind


def fuzz(name, seed, folder):
    """Each mutated input, with its outcome or what it raised, without end."""
    (take, make_seeds), rng = TARGETS[name], random.Random(seed)
    seeds, kept = list(make_seeds(folder)), {}
    for data in seeds:
        take(data, folder)
    while True:
        data = mutate(rng, rng.choice(rng.choice([seeds, list(kept.values()) or seeds])), seeds)
        try:
            result = outcome(take, data, folder)
        except (Exception, Hang) as error:
            result = error
        if isinstance(result, str) and len(data) < 4096:
            kept[result] = data
        yield data, result
