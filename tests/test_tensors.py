"""Tensors in memory, in chunks, on disk, and averaged."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from neurofed_common.tensors import MAX_TENSORS, Layout, TensorError, Tensors
from neurofed_common.transfer import CHUNK_BYTES, DigestError, Spool, chunks
from neurofed_common.v1.tensors_pb2 import DTYPE_FLOAT32, Manifest
from neurofed_common.weights import load_weights, save_weights
from neurofed_coordinator.average import weighted_mean

any_array = arrays.arrays(st.sampled_from(["f2", "f4", "f8", "i4", "i8"]), arrays.array_shapes(min_dims=0, max_side=4))
any_arrays = st.dictionaries(st.text("abc.é1", min_size=1, max_size=5), any_array, min_size=1, max_size=6)


@given(any_arrays)
def test_tensors_cross_the_wire_unchanged(named):
    sent = Tensors.pack(named)
    manifest = Manifest.FromString(sent.manifest.SerializeToString())
    payload = np.frombuffer(b"".join(chunk for _, chunk in chunks(sent.payload)), np.uint8)

    received = Tensors(Layout.from_manifest(manifest), payload)

    assert received.digest == manifest.digest == Tensors.pack(dict(reversed(named.items()))).digest
    for name, array in received.arrays().items():
        np.testing.assert_array_equal(array, named[name], strict=True)
        assert array.flags.aligned


def test_the_digest_covers_names_shapes_and_dtypes():
    variants = [
        {"a": np.zeros(4, "f4")},
        {"b": np.zeros(4, "f4")},
        {"a": np.zeros((2, 2), "f4")},
        {"a": np.zeros(4, "i4")},
    ]
    assert len({Tensors.pack(named).digest for named in variants}) == 4


def spec(name="a", shape=(2,), dtype=DTYPE_FLOAT32):
    return {"name": name, "shape": shape, "dtype": dtype}


@pytest.mark.parametrize(
    "specs",
    [
        [],
        [spec(), spec()],
        [spec("b"), spec("a")],
        [spec(dtype=77)],
        [spec(shape=(2**63, 2**63))],
        [spec(shape=(2**63, 0))],
        [spec(shape=(1,) * 9)],
        [spec("two\nlines")],
        [spec(f"{index:06}") for index in range(MAX_TENSORS + 1)],
    ],
)
def test_a_malformed_manifest_is_refused(specs):
    assert Layout.from_manifest(Manifest(tensors=[spec()], digest="0" * 64)).nbytes == 8
    with pytest.raises(TensorError):
        Layout.from_manifest(Manifest(tensors=specs, digest="0" * 64))


def test_a_spool_resumes_checks_its_digest_and_takes_no_more_than_its_size(tmp_path):
    tensors = Tensors.pack({"a": np.arange(CHUNK_BYTES, dtype=np.float32)})
    Spool(tmp_path / "spool", tensors.layout, tensors.digest).append(b"torn")

    spool = Spool(tmp_path / "spool", tensors.layout, tensors.digest)
    for _, chunk in chunks(tensors.payload, spool.offset):
        spool.append(chunk)
    with pytest.raises(DigestError):
        spool.verified()

    spool.append(tensors.payload[:5].tobytes())
    spool = Spool(tmp_path / "spool", tensors.layout, tensors.digest)
    for _, chunk in chunks(tensors.payload, spool.offset):
        spool.append(chunk)
    np.testing.assert_array_equal(spool.verified().payload, tensors.payload)
    with pytest.raises(TensorError, match="longer"):
        spool.append(b"!")


def test_weights_are_stored_whole_and_damage_is_noticed(tmp_path):
    turned = np.arange(12, dtype=np.float32).reshape(3, 4).T  # safetensors alone would corrupt this
    tensors, path = Tensors.pack({"turned": turned, "count": np.array(7)}), tmp_path / "weights"
    save_weights(path, tensors, {"note": 1})
    content = path.read_bytes()

    loaded, notes = load_weights(path)
    np.testing.assert_array_equal(loaded.arrays()["turned"], turned)
    assert (loaded.digest, notes["note"]) == (tensors.digest, 1)
    save_weights(path, tensors, {"note": 1})
    assert path.read_bytes() == content
    for damaged in (content[:-1], content[:-1] + b"\x01"):
        path.write_bytes(damaged)
        with pytest.raises(TensorError, match="damaged"):
            load_weights(path)


@given(st.lists(st.integers(1, 10**6), min_size=1, max_size=5), st.integers(0, 2**32))
def test_the_mean_is_exact_to_float32_and_leaves_agreed_values_alone(tmp_path_factory, weights, seed):
    rng, folder = np.random.default_rng(seed), tmp_path_factory.mktemp("mean")
    agreed = rng.normal(size=70_001).astype(np.float32)
    sites = [
        {"own": rng.normal(size=3).astype("f4"), "agreed": agreed, "count": rng.integers(-(2**62), 2**62, 2)}
        for _ in weights
    ]
    for index, site in enumerate(sites):
        Tensors.pack(site).payload.tofile(folder / str(index))

    mean = weighted_mean(Tensors.pack(sites[0]).layout, [(folder / str(i), w) for i, w in enumerate(weights)]).arrays()

    def exact(name, index):
        return sum(Fraction(site[name][index].item()) * w for site, w in zip(sites, weights, strict=True)) / sum(
            weights
        )

    np.testing.assert_array_equal(mean["agreed"], agreed)
    np.testing.assert_allclose(mean["own"], [float(exact("own", index)) for index in range(3)], rtol=1e-7)
    assert all(abs(int(mean["count"][index]) - exact("count", index)) <= Fraction(1, 2) for index in range(2))
