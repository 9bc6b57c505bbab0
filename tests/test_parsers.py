"""Whatever a parser is given, it accepts something usable or refuses in words. scripts/fuzz.py searches for longer."""

import json
from contextlib import suppress
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from neurofed_common.errors import NeuroFedError
from neurofed_common.identity import Role
from neurofed_common.invitation import read_invitation, write_invitation
from neurofed_common.plan import Plan, load_plan, parse_plan
from neurofed_common.plan_parts import Input, Training
from neurofed_common.tensors import Tensors
from neurofed_common.text import read_yaml
from neurofed_common.transfer import DigestError, Spool
from neurofed_common.v1.tensors_pb2 import Manifest
from support import fuzzer
from support.datasets import plan


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("parsers")


@pytest.mark.parametrize("parser", fuzzer.TARGETS)
def test_mutated_input_is_accepted_or_refused(parser, folder):
    kinds = set()
    for data, result in islice(fuzzer.fuzz(parser, 0, folder), 200 if parser == "plan-file" else 1000):
        if isinstance(result, BaseException):
            raise AssertionError(data[:2000]) from result
        kinds.add(result)
    assert {"accepted"} < kinds, "the mutations should land on both sides"


def spin(*_):
    while True:
        pass


@pytest.mark.parametrize(
    ("parser", "fault"), [(lambda *_: {}["key"], KeyError), (spin, fuzzer.Hang), (lambda *_: bytes(2**28), MemoryError)]
)
def test_the_fuzzer_notices_a_crash_a_hang_and_a_large_allocation(parser, fault, folder, monkeypatch):
    monkeypatch.setattr(fuzzer, "MAX_CPU_SECONDS", 0.2 if parser is spin else 20)
    with pytest.raises(fault):
        fuzzer.outcome(parser, b"", folder)


specs = st.fixed_dictionaries(
    {
        "name": st.text(max_size=4) | st.sampled_from(["a", "b", "__metadata__"]),
        "dtype": st.integers(0, 6),
        "shape": st.lists(st.integers(0, 3) | st.integers(0, 2**64 - 1), max_size=3),
    }
)


@settings(max_examples=200)
@given(st.lists(specs, min_size=1, max_size=2))
def test_a_manifest_that_is_accepted_can_be_stored_and_read_back(folder, tensors):
    with suppress(NeuroFedError):
        fuzzer.take_manifest(Manifest(tensors=tensors, digest="0" * 64).SerializeToString(), folder)


@given(st.lists(st.integers(0, 64), max_size=5))
def test_a_payload_may_be_cut_anywhere_with_a_restart_at_each_cut(folder, cuts):
    tensors, path = Tensors.pack({"a": np.arange(16, dtype=np.float32)}), folder / "cut"
    path.unlink(missing_ok=True)
    for stop in [*sorted(cuts), 64]:
        spool = Spool(path, tensors.layout, tensors.digest)
        spool.append(tensors.payload[spool.offset : stop].tobytes())
    np.testing.assert_array_equal(spool.verified().payload, tensors.payload)


def test_a_short_payload_is_refused_even_under_its_own_digest(tmp_path):
    layout = Tensors.pack({"a": np.zeros(16, np.float32)}).layout
    spool = Spool(tmp_path / "spool", layout, layout.hasher().update(b"short").hexdigest())
    spool.append(b"short")
    with pytest.raises(DigestError):
        spool.verified()


@given(st.integers(1, 200), st.sampled_from(["\n", "\r\n> ", " "]), st.integers(20, 600))
def test_an_invitation_survives_wrapping_and_never_survives_a_cut(width, between, length):
    text = write_invitation(fuzzer.invitee(), Role.SITE)
    wrapped = between.join(text[start : start + width] for start in range(0, len(text), width))
    assert read_invitation(wrapped, Role.SITE) == fuzzer.invitee()
    with pytest.raises(NeuroFedError, match="cut short"):
        read_invitation(text[: min(length, len(text) - 1)], Role.SITE)


def test_text_that_is_too_long_for_a_file_name_is_refused():
    with pytest.raises(NeuroFedError, match="There is no file"):
        read_invitation("é" * 150, Role.SITE)


def test_an_invitation_from_a_newer_release_is_refused():
    with pytest.raises(NeuroFedError, match="format version 99"):
        read_invitation(write_invitation(fuzzer.invitee().model_copy(update={"format": 99}), Role.SITE), Role.SITE)


keys = st.sampled_from([*Plan.model_fields, *Input.model_fields, *Training.model_fields, "min", "max", "age"])
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4) | st.sampled_from(["T1w", "ridge"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=5,
)


@settings(max_examples=300)
@given(st.dictionaries(st.sampled_from(list(Plan.model_fields)), values, min_size=1, max_size=3))
def test_a_plan_with_any_values_is_refused_or_crosses_the_wire_unchanged(changes):
    try:
        accepted = parse_plan(json.dumps(plan(**changes)))
    except NeuroFedError:
        return
    assert parse_plan(accepted.model_dump_json()) == accepted


@pytest.mark.parametrize(
    ("text", "words"),
    [
        pytest.param("a: " + "[" * 60_000, "levels deep", id="brackets"),
        pytest.param("- " * 30_000, "levels deep", id="dashes"),
        pytest.param(f"a: &a [{'x,' * 4000}]\nb: &b [*a, *a, *a, *a]\nc: [*b, *b, *b, *b]", "50,000", id="aliases"),
        ("? [a]\n: b", "a key must be"),
        (r'name: "\UFFFFFFFF"', "not valid YAML"),
        (r'"\ud800": a', "stands for no character"),
        (r'init: "a\0"', "stands for no character"),
    ],
)
def test_yaml_that_would_hang_or_crash_its_reader_is_refused(text, words, tmp_path):
    (tmp_path / "plan.yaml").write_text(text)
    with pytest.raises(NeuroFedError, match=words):
        load_plan(tmp_path / "plan.yaml")


@pytest.mark.parametrize("blank", ["", "~", "null"])
def test_a_blank_value_is_not_given_or_else_an_error(blank, tmp_path):
    (path := tmp_path / "file.yaml").write_text(f"a: ''\nb:\n  c: {blank}\n\n  d: 1\n")
    assert read_yaml(path) == {"a": "", "b": {"d": "1"}}
    with pytest.raises(NeuroFedError, match=r"line 3 .* has no value"):
        read_yaml(path, blanks=False)
