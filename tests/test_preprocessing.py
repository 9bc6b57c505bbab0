"""`neurofed preprocess`, its quality control, and nodes that preprocess for themselves. The brains are synthetic."""

import itertools
import json
import shutil

import nibabel as nib
import numpy as np
import pytest
from bids import BIDSLayout
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.transform import Rotation

import neurofed
from neurofed_common.grid import STANDARD
from neurofed_common.plan_parts import Input
from neurofed_node.anatomy.volume import Volume, read_volume
from neurofed_node.datasets.bids import Scan
from neurofed_node.datasets.dataset import Dataset
from neurofed_node.inputs.anatomy import Anatomy
from neurofed_node.inputs.cache import TensorCache
from neurofed_node.preprocessing import quality
from neurofed_node.preprocessing.bias import unbiased
from neurofed_node.preprocessing.pipeline import align_t1w
from neurofed_node.preprocessing.records import preprocessed_file
from neurofed_node.preprocessing.template import template
from support.brains import GRID, brain, pose, scanned
from support.datasets import plan, write_scan
from support.federation import cli

PEOPLE = [f"sub-{index:02}" for index in range(1, 5)]
COARSE = {"modality": "T1w", "voxel_mm": 8}
BRAIN_CORNERS = np.array(list(itertools.product((-50, 50), (-80, 50), (-30, 60))))
TINY_SITE = {"min_subjects": 2, "split_seed": 0, "progress": False}


def misplaced_mm(out, person, contrast, true):
    sidecar = preprocessed_file(out, Scan(person), contrast).with_suffix("").with_suffix(".json")
    found = np.array(json.loads(sidecar.read_text())["TemplateToSource"])
    return np.linalg.norm(nib.affines.apply_affine(found - true, BRAIN_CORNERS), axis=1).max()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Four good people, of whom one has a skull and one a FLAIR; a truncated scan; and a table as Excel saves it."""
    raw = tmp_path_factory.mktemp("site") / "données brutes"
    for seed, person in enumerate(PEOPLE):
        write_scan(raw, person, scanned(brain(seed, head=seed == 0), seed))
    nod = nib.affines.from_matvec(Rotation.from_euler("x", 4, degrees=True).as_matrix(), (3, -2, 4))
    write_scan(raw, "sub-02", scanned(brain(9, paint=lambda t1: 300 - t1), 1, nod), suffix="FLAIR")
    broken = write_scan(raw, "sub-05", scanned())
    broken.write_bytes(broken.read_bytes()[:5000])
    rows = "".join(f"{index};{index * 120},5\r\n" for index in range(1, 6))
    (raw / "participants.tsv").write_bytes(f"Our cohort\r\nParticipant ID;Age\r\n{rows}".encode("utf-16"))
    (raw / "participants.json").write_text('{"Age": {"Units": "months"}}')
    done = cli("preprocess", raw, out := raw.parent / "out")
    assert done.returncode == 0, done.stderr
    return raw, out, done, nod


def test_each_brain_lands_on_the_template(site):
    _, out, done, _ = site
    for seed, person in enumerate(PEOPLE):
        assert misplaced_mm(out, person, "T1w", pose(seed)) < 2.5
        image = nib.load(preprocessed_file(out, Scan(person), "T1w"))
        assert (image.shape, nib.aff2axcodes(image.affine)) == ((130, 130, 130), tuple("RAS"))
    assert "Skipped sub-05" in done.stderr


def test_most_of_a_bias_field_is_taken_out():
    clean = template(GRID)
    white, field = clean.data > 0.85 * clean.data.max(), np.exp(np.linspace(-0.5, 0.5, 112, dtype=np.float32))[:, None]
    left = unbiased(Volume(clean.data * field, clean.affine)).data[white] / clean.data[white]
    assert np.log(left).std() < np.log(np.broadcast_to(field, white.shape)[white]).std() / 3


def test_the_skull_comes_off(site):
    mask, true = nib.load(site[1] / "sub-01/anat/sub-01_desc-brain_mask.nii.gz").get_fdata() > 0, brain() > 0
    assert 2 * (mask & true).sum() / (mask.sum() + true.sum()) > 0.93


def test_a_flair_follows_its_t1w_though_the_head_has_moved(site):
    assert misplaced_mm(site[1], "sub-02", "FLAIR", site[3] @ pose(1)) < 2.5


def test_the_output_is_a_bids_derivative_that_reads_as_the_source_does(site):
    raw, out, *_ = site
    layout = BIDSLayout(out, is_derivative=True, validate=False)
    assert len(layout.get(suffix="T1w", space="MNI152NLin2009aSym", desc="preproc", extension=".nii.gz")) == 4
    assert (out / "participants.tsv").read_text().startswith("participant_id\tAge\nsub-01\t")
    before, after = (neurofed.check(folder, label="age") for folder in (raw, out))
    assert (after.label, after.excluded, after.preprocessing) == (before.label, before.excluded, before.preprocessing)
    assert after.label.max == 480.5 / 12
    sheet = (out / "quality.html").read_text()
    assert sheet.index("sub-05") < min(map(sheet.index, PEOPLE)), "the worst come first"


def test_it_resumes_notices_a_change_and_takes_participant_labels(site, tmp_path):
    raw, out = (shutil.copytree(folder, tmp_path / folder.name, copy_function=shutil.copyfile) for folder in site[:2])
    before = {person: preprocessed_file(out, Scan(person), "T1w").stat().st_mtime_ns for person in PEOPLE}
    write_scan(raw, "sub-03", scanned(np.zeros((40, 40, 40))))
    write_scan(raw, "sub-06", scanned())
    preprocessed_file(out, Scan("sub-04"), "T1w").unlink()

    assert cli("preprocess", raw, out, "--participant-label", "1", "sub-02", "03", "04").returncode == 0
    after = {path.parents[1].name: path.stat().st_mtime_ns for path in out.glob("sub-*/anat/*preproc_T1w.nii.gz")}
    untouched = {person: time == before[person] for person, time in after.items()}
    assert untouched == {"sub-01": True, "sub-02": True, "sub-04": False}


def test_labels_are_copied_as_private_as_they_were_and_the_users_own_files_stay(site, tmp_path):
    raw, out = (shutil.copytree(folder, tmp_path / folder.name) for folder in site[:2])
    (raw / "participants.tsv").write_text("participant_id\tage\ttx\n1\tNA\tnone\n2\t30\t\n99\t40\tnever scanned\n")
    (raw / "participants.tsv").chmod(0o640)
    (out / "participants.xlsx").write_text("mine")
    neurofed.preprocess(raw, out, progress=False)

    assert (out / "participants.tsv").read_text() == "participant_id\tage\ttx\nsub-01\tn/a\tnone\nsub-02\t30\tn/a\n"
    assert (out / "participants.tsv").stat().st_mode & 0o777 == 0o640
    (out / "participants.tsv").write_text("edited")
    neurofed.preprocess(raw, out, progress=False)
    assert [(out / f"participants.{kind}").read_text() for kind in ("tsv", "xlsx")] == ["edited", "mine"]


def test_it_refuses_what_would_mix_or_lose_files(site):
    raw, out, *_ = site
    write_scan(other := out.parent / "other", "sub-01", scanned(seed=7))
    for arguments, keys, message in (
        ((other, out), {}, "made from another dataset"),
        ((raw, raw), {}, "holds other files"),
        ((raw, out), {"voxel_mm": 2}, "preprocessed another way"),
        ((out, out.parent / "again"), {}, "preprocessed already"),
        ((raw, out), {"participant_label": "77"}, 'no participant "77"'),
    ):
        with pytest.raises(neurofed.NeuroFedError, match=message):
            neurofed.preprocess(*arguments, **keys)


@settings(max_examples=4)
@given(st.permutations(range(3)), st.tuples(*[st.sampled_from((1, -1))] * 3))
def test_any_axis_order_gives_the_same_preprocessed_scan(site, tmp_path_factory, axes, signs):
    stored = nib.load(site[0] / "sub-03/anat/sub-03_T1w.nii.gz").as_reoriented(np.c_[axes, signs])
    aligned, _ = align_t1w(read_volume(write_scan(tmp_path_factory.mktemp("order"), "sub-1", stored)), STANDARD)
    expected = read_volume(preprocessed_file(site[1], Scan("sub-03"), "T1w")).data
    np.testing.assert_allclose(aligned.data, expected, atol=1)


def test_a_ruined_scan_is_left_out_with_its_reason(tmp_path):
    write_scan(tmp_path / "raw", "sub-1", scanned(brain()[:, :, ::-1]))
    with pytest.raises(neurofed.NeuroFedError, match="No scan passed"):
        neurofed.preprocess(tmp_path / "raw", tmp_path / "out", progress=False)

    assert "look for a wrong orientation" in (tmp_path / "out/quality.html").read_text()
    assert not list(tmp_path.glob("out/sub-*"))


def test_each_kind_of_damage_fails_its_own_test(site):
    good = read_volume(preprocessed_file(site[1], Scan("sub-03"), "T1w")).data
    grain = (
        np.random.default_rng(0).uniform(0, 2, (65, 65, 65)).astype(np.float32).repeat(2, 0).repeat(2, 1).repeat(2, 2)
    )
    x, y, z = np.ogrid[:130, :130, :130]
    for reason, data, scale, millilitres in (
        ("blank or outside", good * (abs(y - 60) > 4), 1, 1400),
        ("noise or motion", good * (0.7 + 0.3 * grain), 1, 1400),
        ("blurred", ndimage.gaussian_filter(good, 4), 1, 1400),
        (
            "noisier than the rest",
            np.where(np.hypot(np.hypot(x - 45, y - 80), z - 75) < 14, good * grain, good),
            1,
            1400,
        ),
        ("stretched", good, 1.5, 1400),
        ("would hold 300 mL", good, 1, 300),
    ):
        assert reason in quality.judge_t1w(data, STANDARD, np.diag([1, 1, scale, 1]), millilitres).failure


def test_a_contrast_that_does_not_line_up_fails(site):
    t1w, flair = (read_volume(preprocessed_file(site[1], Scan("sub-02"), name)).data for name in ("T1w", "FLAIR"))
    assert quality.judge_contrast(flair, t1w, STANDARD).failure is None
    assert "does not line up" in quality.judge_contrast(np.roll(flair, 5, 1), t1w, STANDARD).failure


def test_raw_scans_and_their_derivatives_give_the_same_tensor(site, tmp_path):
    def tensor(root):
        scans, cache = Anatomy(Dataset(root), Input(**COARSE)), TensorCache(tmp_path / "tensors" / root.name)
        found = scans.tensors([Scan("sub-03")], cache, tmp_path / "store", 1, lambda _: None)
        return scans.prepared, np.load(found.values[Scan("sub-03")]).tobytes()

    neurofed.preprocess(site[0], tmp_path / "for-the-plan", participant_label="03", voxel_mm=8, progress=False)
    assert tensor(site[0]) == tensor(site[1]) == tensor(tmp_path / "for-the-plan")
    with pytest.raises(neurofed.NeuroFedError, match="lack the detail"):
        Anatomy(Dataset(tmp_path / "for-the-plan"), Input(modality="T1w"))


def test_a_node_preprocesses_raw_scans_once_and_predict_does_the_same(site, tmp_path, caplog):
    raw, out = tmp_path / "raw", site[1]
    shutil.copytree(site[0], raw, ignore=shutil.ignore_patterns("sub-01"))
    for attempt in ("first", "second"):
        caplog.clear()
        result = neurofed.local(plan(input=COARSE, model="ridge"), {"a": raw}, out=tmp_path / attempt, **TINY_SITE)
        assert ("Preprocessed 4 of 4" in caplog.text) == (attempt == "first")

    assert result.preprocessing.fingerprint in (out / "dataset_description.json").read_text()
    from_raw, from_derivative = (neurofed.predict(tmp_path / "first", folder) for folder in (raw, out))
    assert [row.prediction for row in from_raw] == pytest.approx([row.prediction for row in from_derivative[1:]])


def test_sites_that_were_prepared_differently_are_caught_before_round_one(site, tmp_path):
    as_they_are, out = plan(input=COARSE | {"preprocess": "none"}, model="ridge"), tmp_path / "run"
    with pytest.raises(neurofed.NeuroFedError, match=r"at a they are taken as they are .* at b they are registered"):
        neurofed.local(as_they_are, {"a": site[0], "b": site[1]}, out=out, **TINY_SITE)
    assert not out.exists()

    neurofed.local(as_they_are, {"a": site[0]}, out=out, **TINY_SITE)
    with pytest.raises(neurofed.NeuroFedError, match="Give it the raw scans"):
        neurofed.predict(out, site[1])
