"""A site's half of secure aggregation: each pair of sites shares a mask, which one adds and the other subtracts."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from blake3 import blake3
from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from google.protobuf.message import DecodeError

from neurofed_common import fixed_point, sums
from neurofed_common.errors import SiteError
from neurofed_common.files import replacing
from neurofed_common.fixed_point import BLOCK, FIGURE_BYTES
from neurofed_common.identity import Credential, Identity, Role, fingerprint, load_key
from neurofed_common.steps import plan_of
from neurofed_common.tensors import Array, Tensors
from neurofed_common.v1 import task_pb2
from neurofed_common.v1.node_pb2 import Assignment, DeliverRequest
from neurofed_common.v1.task_pb2 import Masking, Result, SignedKey
from neurofed_node.stewardship.queries import refusal

_ECDSA = ec.ECDSA(hashes.SHA256())
_SMALLEST_PEAK = 1e-15  # so that fixed point holds it to many digits
KEY_LOST = task_pb2.FAILURE_KEY_LOST, "The key for a masked step is lost, so the step starts again."


def _changes(before: Array, after: Array) -> Iterator[Array]:
    before, after = before.reshape(-1), after.reshape(-1)
    wide = np.promote_types(before.dtype, np.float32) if before.dtype.kind == "f" else np.int64
    for first in range(0, len(before), BLOCK):
        yield np.subtract(after[first : first + BLOCK], before[first : first + BLOCK], dtype=wide)


class MaskedAnswer:
    """One answer, which never leaves as it is. `asked` is the step without `masking`, the same at every site."""

    def __init__(
        self, asked: Assignment, answer: DeliverRequest, model: Tensors | None, update: Tensors | None, key_file: Path
    ) -> None:
        self._plan, self._task, self._result = plan_of(asked), asked.task, answer.result
        self._context = f"neurofed masks {asked.step_id} {blake3(asked.plan.encode()).hexdigest()} ".encode()
        self._key_file, self._own = key_file, blake3(answer.SerializeToString()).digest()
        self._pairs = (
            list(zip(model.arrays().values(), update.arrays().values(), strict=True)) if model and update else []
        )
        self._layout = fixed_point.masked_layout(model.layout) if model and update else None

    def _stored_key(self) -> tuple[X25519PrivateKey, SignedKey] | None:
        """A key serves one answer only: two answers under one mask would show their difference."""
        try:
            stored = self._key_file.read_bytes()
            private, signed = X25519PrivateKey.from_private_bytes(stored[32:64]), SignedKey.FromString(stored[64:])
        except (FileNotFoundError, ValueError, DecodeError):
            return None
        intact = stored[:32] == self._own and signed.key == private.public_key().public_bytes_raw()
        return (private, signed) if intact else None

    def offer(self, credential: Credential) -> Result:
        if not self._stored_key():
            private = X25519PrivateKey.generate()
            public = private.public_key().public_bytes_raw()
            signed = SignedKey(
                key=public,
                signature=load_key(credential.key).sign(self._context + public, _ECDSA),
                certificate=credential.parsed.public_bytes(serialization.Encoding.DER),
            )
            with replacing(self._key_file, sync=False) as draft:
                draft.touch(0o600)
                draft.write_bytes(self._own + private.private_bytes_raw() + signed.SerializeToString())
        result, stored = sums.without_addends(self._result), self._stored_key()
        assert stored
        result.key.CopyFrom(stored[1])
        return result

    def _verify(
        self, site: str, signed: SignedKey, authority: x509.Certificate, pins: Mapping[str, str] | None
    ) -> None:
        try:
            certificate = x509.load_der_x509_certificate(signed.certificate)
            certificate.verify_directly_issued_by(authority)
            key = certificate.public_key()
            if Identity.of(certificate) != (site, Role.SITE) or not isinstance(key, ec.EllipticCurvePublicKey):
                raise InvalidSignature
            key.verify(signed.signature, self._context + signed.key, _ECDSA)
        except (InvalidSignature, UnsupportedAlgorithm, ValueError, TypeError):
            raise SiteError(task_pb2.FAILURE_PEER_UNKNOWN, f"{site!r} did not sign its key for this step.") from None
        if pins is not None and pins.get(site, "").lower() != fingerprint(certificate):
            raise SiteError(
                task_pb2.FAILURE_PEER_UNKNOWN,
                f"The key of {site!r} is not the one in the policy's `peers`. Ask that site for its fingerprint.",
            )

    def _streams(
        self, masking: Masking, credential: Credential, pins: Mapping[str, str] | None
    ) -> list[tuple[int, CipherContext]]:
        """The sign and the mask for each other site. Other keys or peaks give masks that have nothing in common."""
        roster, name, stored = self._plan.sites or (), credential.identity.name, self._stored_key()
        if len(masking.keys) != len(roster) or len(set(roster)) < len(roster):
            raise refusal("its keys are not those of the plan's sites")
        if not stored or masking.keys[roster.index(name)].key != stored[1].key:
            raise SiteError(*KEY_LOST)
        shared = Masking(keys=masking.keys, peaks=masking.peaks).SerializeToString(deterministic=True)
        purpose, authority = self._context + blake3(shared).digest(), credential.authority.encode()
        streams = []
        for site, signed in zip(roster, masking.keys, strict=True):
            if site != name:
                self._verify(site, signed, x509.load_pem_x509_certificate(authority), pins)
                secret = stored[0].exchange(X25519PublicKey.from_public_bytes(signed.key))
                key = HKDF(hashes.SHA256(), 32, None, purpose).derive(secret)
                streams.append(
                    (1 if name < site else -1, Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor())
                )
        return streams

    def _weight(self, masking: Masking) -> int:
        """The site's own doing, or the coordinator could drown the others' parts with one site's."""
        if not self._task.HasField("train") or self._plan.training.weighting == "equal":
            return 1
        return self._result.training.scans * (min(100, max(1, masking.worth)) if self._plan.maps else 1)

    def figures(self, masking: Masking, credential: Credential, pins: Mapping[str, str] | None) -> Result:
        streams, figures = self._streams(masking, credential, pins), sums.addends(self._plan, self._task, self._result)
        if self._pairs:
            weight = self._weight(masking)
            peaks = [float(np.max([np.abs(change).max() for change in _changes(*pair)])) for pair in self._pairs]
            figures += [weight, *(peak and max(weight * peak, _SMALLEST_PEAK) for peak in peaks)]
        if not all(abs(figure) < 1e40 for figure in figures):
            raise SiteError(task_pb2.FAILURE_NON_FINITE, "The trained weights or their errors are not finite.")
        numbers = fixed_point.from_figures(figures)
        for sign, stream in streams:
            masks = fixed_point.from_bytes(stream.update(bytes(FIGURE_BYTES * len(numbers))))
            numbers = [number + sign * mask for number, mask in zip(numbers, masks, strict=True)]
        return Result(masked=fixed_point.to_bytes(numbers))

    def tensors(self, masking: Masking, credential: Credential, pins: Mapping[str, str] | None) -> Tensors:
        if not self._layout or len(masking.peaks) != len(self._pairs):
            raise refusal("its peaks are not those of the model")
        streams, weight = self._streams(masking, credential, pins), self._weight(masking)
        masked = Tensors(self._layout, np.empty(self._layout.nbytes, np.uint8))
        out, start = masked.payload.view(np.int32), 0
        zeros, mask = memoryview(bytes(4 * BLOCK)), np.empty(BLOCK + 4, np.int32)  # the cipher wants room to spare
        for pair, peak in zip(self._pairs, masking.peaks, strict=True):
            for change in _changes(*pair):
                if not (math.isfinite(peak) and weight * float(np.abs(change).max()) <= peak * (1 + 1e-12)):
                    raise refusal("its peaks are below the site's own")
                block = out[start : (start := start + len(change))]
                levels = np.multiply(change, weight / fixed_point.quantum(peak), dtype=np.float64)
                np.rint(levels, out=block, casting="unsafe")
                for sign, stream in streams:
                    stream.update_into(zeros[: block.nbytes], mask.view(np.uint8).data)
                    (np.add if sign > 0 else np.subtract)(block, mask[: len(block)], out=block)
        return masked
