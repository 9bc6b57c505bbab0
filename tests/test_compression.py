"""Changes in 8 and 16 bits: the codec, and real federations of scripted sites."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import neurofed
from neurofed_common.compression import Codec
from neurofed_common.plan import parse_plan
from neurofed_common.tensors import Tensors
from support.datasets import plan
from support.scripted import HUGE_COUNTER, first_weights

WIDTHS = {"8bit": 127, "16bit": 32767}


def model(seed, spread=1):
    rng = np.random.default_rng(seed)
    sizes = {"one": (), "short": (3, 5), "block": (1024,), "ragged": (70_001,), "long": (3, 2**16)}
    arrays = {name: np.asarray(spread * rng.standard_normal(size), np.float32) for name, size in sizes.items()}
    exact = {"norm.running_var": np.float32(rng.random(7)), "count": np.array(HUGE_COUNTER + seed)}
    return Tensors.pack(arrays | exact | {"half": np.float16(rng.random(3)), "double": rng.random(2)})


@pytest.mark.parametrize("width", WIDTHS)
def test_each_tensor_is_rounded_on_its_own_scale_and_variances_and_counters_are_exact(width):
    base, new = model(0), model(1)
    new.arrays()["short"][...] = base.arrays()["short"] + 1e-4
    new.arrays()["block"][...] = base.arrays()["block"]
    codec = Codec(base.layout, width)
    changes, _ = codec.encode(base, new, None)

    assert changes.layout.nbytes < 1.01 * base.layout.nbytes / (4 if width == "8bit" else 2)
    for name, got in codec.decode(base, changes).arrays().items():
        wanted, before = new.arrays()[name], base.arrays()[name]
        if name in ("norm.running_var", "count", "half", "double", "block"):
            np.testing.assert_array_equal(got, wanted)
        else:
            assert np.abs(got - wanted).max() <= np.abs(wanted - before).max() / WIDTHS[width] / 2 + 1e-6


def test_a_change_too_small_for_one_round_arrives_over_many():
    step = np.float32([1, *[0.001] * 99])
    now, residual = Tensors.pack({"w": np.zeros(100, np.float32)}), None
    codec = Codec(now.layout, "8bit")
    for number in range(100):
        changes, residual = codec.encode(now, Tensors.pack({"w": now.arrays()["w"] + step}), residual)
        now = codec.decode(now, changes)
        assert number or not now.arrays()["w"][1:].any()
    assert now.arrays()["w"] == pytest.approx(100 * step, abs=1 / 254 + 1e-4)


@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_a_value_that_is_not_finite_stays_so_and_does_not_haunt_the_next_round(fault):
    base, broken = model(0), model(1)
    broken.arrays()["ragged"][5] = fault
    codec = Codec(base.layout, "8bit")
    changes, residual = codec.encode(base, broken, None)

    assert not np.isfinite(codec.decode(base, changes).arrays()["ragged"][5])
    codec.decode(base, codec.encode(base, model(2), residual)[0]).require_finite()


@pytest.mark.parametrize("typed", ["8", 8, "8-bit", "8 Bits", "8BIT"])
def test_a_width_as_people_type_it(typed):
    assert parse_plan(plan(compression=typed)).compression == "8bit"


def test_what_cannot_work_is_refused():
    with pytest.raises(neurofed.NeuroFedError, match="'none', '16bit' or '8bit'"):
        parse_plan(plan(compression="4bit"))
    with pytest.raises(neurofed.NeuroFedError, match="needs 32 bits"):
        parse_plan(plan(compression="8bit", privacy={"secure_aggregation": True}))


@pytest.mark.parametrize(("width", "share"), [("8bit", 1 / 4), ("16bit", 1 / 2)])
def test_a_run_moves_only_changes_after_its_first_weights(scripted, tmp_path, width, share):
    result = scripted.train(tmp_path, rounds=3, compression=width)

    weights = load_file(tmp_path / "model.safetensors")
    np.testing.assert_allclose(weights["wide"], first_weights()["wide"] + 3 * 4.6, rtol=1e-5)
    assert (weights["batches"], weights["constant"].tolist()) == (15, [HUGE_COUNTER])
    size = sum(array.nbytes for array in weights.values())
    assert result.traffic.bytes_up == pytest.approx(size * (1 + 9 * share), rel=0.01)
    assert result.traffic.bytes_down == pytest.approx(size * (3 + 9 * share), rel=0.01)


@pytest.mark.parametrize(("fault", "cause"), [("nan", "non-finite"), ("absurd", "moved by")])
def test_a_bad_update_is_still_refused(scripted, tmp_path, fault, cause):
    with pytest.raises(neurofed.NeuroFedError, match=f'tensor "wide" .*{cause}'):
        scripted.train(tmp_path, name=fault, rounds=3, compression="8bit")
