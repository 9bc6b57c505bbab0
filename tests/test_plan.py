"""Plans and invitations as people type, save and paste them."""

from datetime import timedelta
from pathlib import Path

import pytest

from neurofed_common.errors import NeuroFedError
from neurofed_common.identity import Identity, Role
from neurofed_common.invitation import read_invitation, write_invitation
from neurofed_common.plan import load_plan, parse_plan
from neurofed_coordinator.authority import Authority

PLAN = "name: brain-age  # größe\ninput: {modality: T1w}\nlabel: age\nmodel: densenet121\nrounds: 100\n"


@pytest.fixture
def load(tmp_path):
    def load(content):
        (tmp_path / "plan.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return load_plan(tmp_path / "plan.yaml")

    return load


def test_five_lines_are_a_whole_plan(load):
    plan = load(PLAN)
    assert (plan.input.voxel_mm, plan.input.shape, plan.rounds) == (1.4, (130, 130, 130), 100)
    assert parse_plan(plan.model_dump_json()) == plan


@pytest.mark.parametrize("path", sorted(Path(__file__).parents[1].rglob("examples/*.yaml")), ids=lambda path: path.name)
def test_the_examples_are_valid(path):
    assert load_plan(path).name == path.stem


@pytest.mark.parametrize(
    "saved",
    [
        PLAN.encode("utf-8-sig"),
        PLAN.encode("utf-16"),
        PLAN.encode("cp1252"),
        PLAN.replace("\n", "\r\n"),
        PLAN.replace(" {modality: T1w}", "\n\tmodality: T1w"),
        PLAN.replace(": ", ":\N{NO-BREAK SPACE}"),
        PLAN.replace("100", "'100'") + "training:\nsites: null\nformat: 1\n",
    ],
)
def test_a_plan_saved_another_way_is_the_same_plan(load, saved):
    assert load(saved) == load(PLAN)


def test_a_protocol_sets_defaults_that_the_plan_can_change(load):
    recipe = load(PLAN + "protocol: flightcase\ntraining: {resamples: 2}").training
    assert (recipe.resamples, recipe.schedule, recipe.standardise_labels) == (2, "plateau", False)


def test_a_plan_with_every_key_survives_its_own_json(load):
    plan = load(
        PLAN.replace("label: age", "label: [age, group]").replace("T1w", "[T1w, FLAIR]").replace("densenet", "DenseNet")
        + "classes: {group: [control|0, patient|1]}\nwhere: {age: {min: 18}, scanner: [1, 2], hand: right}\n"
        + "init: earlier\ncompare: [single, demographics]\ntest_sites: c"
    )
    assert parse_plan(plan.model_dump_json()) == plan
    assert (plan.transfer, plan.labels[1].classes[1]) == ("deep", ("patient", "1"))


def test_yaml_does_not_reinterpret_what_was_typed(load):
    plan = load(PLAN.replace("100", "010") + "sites: [no, 007]\ntraining: {learning_rate: 1e-4, augment: no}\n")
    assert (plan.rounds, plan.sites) == (10, ("no", "007"))
    assert (plan.training.learning_rate, plan.training.augment) == (1e-4, False)


@pytest.mark.parametrize(("given", "voxel_mm", "side"), [("voxel_mm: 3.5", 3.5, 52), ("shape: [91, 91, 91]", 2, 91)])
def test_half_a_grid_still_holds_the_brain(load, given, voxel_mm, side):
    grid = load(PLAN.replace("T1w", f"T1w, {given}")).input
    assert (grid.voxel_mm, grid.shape) == (voxel_mm, (side,) * 3)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PLAN.replace("rounds", "ruonds"), 'unknown key "ruonds". Did you mean "rounds"'),
        (PLAN + "training: {batchsize: 4}", 'training: unknown key "batchsize". Did you mean "batch_size"'),
        (PLAN + "batch_size: 4", "belongs under `training`"),
        (PLAN.replace("label: age\n", ""), "label: this is required"),
        (PLAN.replace("densenet121", "resnet"), r'unknown model "resnet". Did you mean "resnet\d+"'),
        (PLAN + "transfer: shallow", "needs `init`"),
        (PLAN + "classes: [ill, well|ILL]", "the same one twice"),
        (PLAN + "classes: {sex: [f, m]}", "not in `label`"),
        (PLAN + "sites: [a]\ntest_sites: a", "none would train"),
        (PLAN + "where: {age: {mn: 3}}", 'Did you mean "min"'),
        (PLAN.replace("densenet121", "ridge"), "at most 20 rounds"),
        (PLAN.replace("100", "-1"), "rounds: .* greater than or equal to 1"),
        (PLAN.replace("T1w", "T1w, voxel_mm: 8"), "at least 32 voxels"),
        (PLAN + "training: {learning_rate: nan}", "finite"),
        (PLAN + "rounds: 5", 'line 6 .* "rounds" is given twice'),
        (PLAN.replace("}", ""), "line 3 is not valid YAML"),
        ("", "holds no settings"),
        ("a: &a [x]\nb: [" + "*a, " * 17 + "]", "aliases"),
        ("a: " + "[" * 2000, "not valid YAML"),
        ("#" * 70_000, "larger than the limit"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_bad_plan_names_its_fault(load, content, message):
    with pytest.raises(NeuroFedError, match=message):
        load(content)


def test_an_invitation_survives_mail_but_not_damage(tmp_path):
    invitee = Authority.create(tmp_path / "ca").credential(
        Identity("a", Role.INVITEE), "fed.example.org:7443", timedelta(days=1)
    )
    text = write_invitation(invitee, Role.SITE)
    mailed = "".join(f"> {text[start : start + 70]}\r\n" for start in range(0, len(text), 70))
    (tmp_path / "file").write_bytes(mailed.encode("utf-16"))

    assert read_invitation(text, Role.SITE) == read_invitation(tmp_path / "file", Role.SITE) == invitee
    for damaged in (text[:-3], text[:40], text[:300] + text[301:]):
        with pytest.raises(NeuroFedError, match="cut short or damaged"):
            read_invitation(damaged, Role.SITE)
    with pytest.raises(NeuroFedError, match="There is no file"):
        read_invitation(tmp_path / "typo", Role.SITE)


@pytest.mark.parametrize(
    "line",
    ["privacy: {epsilon:8}", "privacy: {secure_aggregation}", "where: {sex:F}", "strategy: {name: fedprox, mu: 0,1}"],
)
def test_a_slip_between_braces_loses_no_setting_in_silence(tmp_path, line):
    (tmp_path / "plan.yaml").write_text(f"name: x\ninput: {{modality: T1w}}\nlabel: age\nmodel: sfcn\n{line}\n")
    with pytest.raises(NeuroFedError, match=r"line 5 .* has no value"):
        load_plan(tmp_path / "plan.yaml")
