"""Finding scans, reading them, and bringing them to the plan's grid."""

import gzip
import itertools

import nibabel as nib
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from neurofed_common.errors import NeuroFedError
from neurofed_common.plan_parts import Input
from neurofed_node.anatomy.volume import UnusableScanError, glance_at, read_volume
from neurofed_node.datasets.bids import Scan, parse_selection
from neurofed_node.datasets.dataset import Dataset
from neurofed_node.inputs.anatomy import Anatomy
from neurofed_node.inputs.cache import TensorCache
from support.datasets import GRID, head, image, write_scan

AFFINE = image().affine


def cached(root, **keys):
    scans = Anatomy(Dataset(root), Input(**GRID | keys))
    return scans.tensors(scans.found.values, TensorCache(root / "cache"), root / "store", 1, lambda _: None)


def find_scans(root, select=""):
    return list(Dataset(root, parse_selection(select)).anatomy("T1w").values.values())


@pytest.fixture
def tensor(tmp_path_factory):
    def tensor(scan, **how):
        write_scan(root := tmp_path_factory.mktemp("scan"), "sub-1", scan, **how)
        if reason := (found := cached(root)).skipped.get(Scan("sub-1")):
            raise UnusableScanError(reason)
        return np.load(found.values[Scan("sub-1")])[0]

    return tensor


def test_the_grid_is_ras_centred_and_z_scored(tensor):
    found = tensor(image(np.pad(head(), [(9, 0), (0, 4), (0, 0)]))).astype(float)

    assert found.shape == (16, 16, 16)
    assert (found.mean(), found.std()) == pytest.approx((0, 1), abs=1e-3)
    assert np.argwhere(found > 0).mean(0) == pytest.approx(7.5, abs=0.6)
    assert found[12, 8, 8] > found[3, 8, 8], "the test head is brighter on its right"


def test_all_48_axis_orders_give_the_same_tensor(tensor):
    expected = tensor(image())
    for axes, signs in itertools.product(itertools.permutations(range(3)), itertools.product((1, -1), repeat=3)):
        np.testing.assert_array_equal(tensor(image().as_reoriented(np.c_[axes, signs])), expected)


def test_other_containers_give_the_same_tensor(tensor):
    scaled, one_form, in_metres = image(), image(), image(affine=np.diag([0.008, 0.008, 0.008, 1]))
    scaled.set_data_dtype(np.int16)
    one_form.set_qform(AFFINE, 1)
    one_form.set_sform(None, 0)
    in_metres.header.set_xyzt_units("meter")
    holes = np.where(head() == 0, np.nan, head())
    for scan in (scaled, one_form, in_metres, nib.Nifti2Image(head(), AFFINE), image(head()[..., None]), image(holes)):
        np.testing.assert_allclose(tensor(scan, extension=".nii"), tensor(image()), atol=4e-3)


def test_an_oblique_anisotropic_scan_gives_the_same_tensor_up_to_interpolation(tensor):
    def sampled(matrix, shape):
        affine = nib.affines.from_matvec(matrix, -matrix @ (np.array(shape) - 1) / 2)
        points = nib.affines.apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1))
        return image(np.exp(-(np.square(points / (25, 50, 35)).sum(-1) ** 2)).astype(np.float32), affine)

    upright = tensor(sampled(np.diag([2.0, 2, 2]), (90, 90, 90)))
    oblique = tensor(sampled(Rotation.from_euler("xz", (20, 25), degrees=True).as_matrix() * (2, 2, 3), (90, 90, 60)))
    assert np.corrcoef(upright.ravel(), oblique.ravel())[0, 1] > 0.995


def with_forms(qform, sform):
    scan = image()
    scan.set_qform(qform, int(qform is not None))
    scan.set_sform(sform, int(sform is not None))
    return scan


@pytest.mark.parametrize(
    ("scan", "reason"),
    [
        (image(np.stack([head()] * 2, -1)), "not one 3D volume"),
        (image(np.zeros_like(head())), "blank"),
        (image(np.full_like(head(), np.nan)), "NaN"),
        (image(affine=np.diag([0.008, 0.008, 0.008, 1])), "no head scan"),
        (with_forms(None, None), "left and right are unknown"),
        (with_forms(AFFINE * [-1, 1, 1, 1], AFFINE), "disagree on left and right"),
    ],
)
def test_an_unusable_scan_says_why(tensor, scan, reason):
    with pytest.raises(UnusableScanError, match=reason):
        tensor(scan)


def test_broken_files_say_why(tmp_path):
    path = write_scan(tmp_path, "sub-1")
    path.write_bytes(path.read_bytes()[:900])
    with pytest.raises(UnusableScanError, match="truncated"):
        read_volume(path)

    header = image().header
    header.set_data_shape((2000, 2000, 2000))
    path.write_bytes(gzip.compress(header.binaryblock + bytes(4)))
    with pytest.raises(UnusableScanError, match="over the limit"):
        read_volume(path)

    path.unlink()
    path.symlink_to("../../.git/annex/gone")
    with pytest.raises(UnusableScanError, match="datalad get"):
        read_volume(find_scans(tmp_path)[0])


def test_one_native_scan_is_chosen_for_each_session(tmp_path):
    root = tmp_path / "données [1]"
    wanted = [
        write_scan(root, "sub-1", entities="run-1"),
        *(write_scan(root, "sub-2", session=s) for s in ("ses-a", "ses-b")),
    ]
    write_scan(root, "sub-1", entities="run-2")
    write_scan(root, "sub-1", entities="part-phase")
    write_scan(root, "sub-2", session="ses-a", entities="acq-fast")
    write_scan(root, "sub-3", entities="space-MNI152_desc-preproc")
    write_scan(root / "sourcedata", "sub-4")
    wanted[0].with_name("._" + wanted[0].name).write_text("resource fork")
    wanted[0].with_name("sub-1_run-1_T1w.json").write_text("{broken")

    assert find_scans(root) == wanted
    assert [path.name for path in find_scans(root, "run=02")] == ["sub-1_run-2_T1w.nii.gz"]
    assert [path.name for path in find_scans(root, "acq-fast, ses=a")] == ["sub-2_ses-a_acq-fast_T1w.nii.gz"]


def test_two_template_spaces_are_never_mixed(tmp_path):
    write_scan(tmp_path, "sub-1", entities="space-A")
    assert len(find_scans(tmp_path)) == 1
    write_scan(tmp_path, "sub-2", entities="space-B")
    with pytest.raises(NeuroFedError, match=r"several spaces \(A, B\).*--select space=A"):
        find_scans(tmp_path)
    assert [path.name for path in find_scans(tmp_path, "space=B")] == ["sub-2_space-B_T1w.nii.gz"]


def test_scans_in_mni_space_keep_their_place(tensor):
    def bright_side(entities):
        shifted = nib.affines.from_matvec(AFFINE[:3, :3], (-50, -100, -60))
        return np.argwhere(tensor(image(affine=shifted), entities=entities) > 0).mean(0)[0] - 7.5

    assert abs(bright_side("")) < 0.6
    assert bright_side("space-MNI152NLin6Asym") == pytest.approx(2.5, abs=0.3)


def test_contrasts_become_channels_and_a_person_without_one_is_skipped(tmp_path):
    for person in ("sub-1", "sub-2"):
        write_scan(tmp_path, person)
    write_scan(tmp_path, "sub-1", image(head(age=80)), suffix="FLAIR")
    found = cached(tmp_path, modality=["T1w", "FLAIR"])

    t1w, flair = np.load(found.values[Scan("sub-1")])
    np.testing.assert_array_equal(t1w, np.load(cached(tmp_path).values[Scan("sub-1")])[0])
    assert flair[8, 8, 5:11].sum() < t1w[8, 8, 5:11].sum()
    assert found.skipped == {Scan("sub-2"): "it has no FLAIR scan"}


@pytest.mark.parametrize("extension", [".nii", ".nii.gz"])
def test_a_glance_finds_cut_and_blank_files_and_decodes_no_sound_one(tmp_path, extension, monkeypatch):
    blank = write_scan(tmp_path, "sub-0", image(np.zeros((90, 90, 90), np.int16)), extension=extension)
    cut, sound = (write_scan(tmp_path, person, extension=extension) for person in ("sub-1", "sub-2"))
    cut.write_bytes(cut.read_bytes()[:-100])
    for path, reason in ((blank, "blank"), (cut, "truncated")):
        with pytest.raises(UnusableScanError, match=reason):
            glance_at(path)
    monkeypatch.setattr("neurofed_node.anatomy.volume.read_volume", pytest.fail)
    glance_at(sound)


def test_the_cache_decodes_once_notices_a_change_and_forgets_whoever_has_left(tmp_path):
    def entry():
        path = cached(tmp_path).values[Scan("sub-1")]
        return path.stat().st_mtime_ns, np.load(path).tobytes()

    write_scan(tmp_path, "sub-1")
    first = entry()
    assert entry() == first
    write_scan(tmp_path, "sub-1", image(head(age=80)))
    write_scan(tmp_path, "sub-2")
    assert entry()[1] != first[1]
    assert len(list(tmp_path.glob("cache/*/*"))) == 2
    TensorCache(tmp_path / "cache").forget_all_but([Scan("sub-1")])
    assert len(list(tmp_path.glob("cache/*/*"))) == 1
