"""Connectomes as sites really have them, and the commands that bring other layouts into BIDS."""

import nibabel as nib
import numpy as np
import pytest
from nibabel.cifti2 import BrainModelAxis, ParcelsAxis, SeriesAxis
from scipy.io import savemat

import neurofed
from neurofed_common.regions import RegionError, align, codes
from neurofed_node.anatomy.volume import UnusableScanError
from neurofed_node.connectomes.files import ConnectomeFiles
from neurofed_node.datasets.bids import Scan
from neurofed_node.datasets.dataset import Dataset

RNG = np.random.default_rng(0)
SERIES = RNG.normal(size=(40, 12)) + RNG.normal(size=(40, 1)) * np.r_[3, 3, np.full(10, 0.5)]
R, NAMES, NUMBERS = np.corrcoef(SERIES.T), [f"{side}_{i}" for side in ("LH", "RH") for i in range(6)], list(range(12))
Z = np.arctanh(R - np.eye(12))


def text(values, header=None, index=None, delimiter="\t"):
    rows = [[*([index[n]] if index else []), *(f"{v:.6f}" for v in row)] for n, row in enumerate(values)]
    return "".join(delimiter.join(map(str, row)) + "\n" for row in ([header] if header else []) + rows)


def write(root, name, content, person="sub-1"):
    folder, _, name = f"func/{name}".rpartition("/")
    (root / person / folder).mkdir(parents=True, exist_ok=True)
    (root / person / folder / f"{person}_task-rest_{name}").write_bytes(
        content.encode() if isinstance(content, str) else content
    )


def read(root, person="sub-1", structural=False):
    files = ConnectomeFiles(Dataset(root), structural)
    return files.read(files.by_atlas["a"][Scan(person)])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("atlas-A_stat-mean_timeseries.tsv", text(SERIES, NAMES)),
        ("seg-A_stat-pearsoncorrelation_relmat.tsv", text(R, ["Node", *NAMES], NAMES)),
        ("atlas-A_measure-pearsoncorrelation_conmat.tsv", text(R[::-1], ["Node", *NAMES], NAMES[::-1])),
        ("seg-A_desc-denoise_timeseries.tsv", text(SERIES, NUMBERS)),
        ("seg-A_meas-PearsonCorrelation_desc-denoise_relmat.tsv", text(R, NUMBERS)),
        ("task-rest/feature-corr_atlas-A_timeseries.tsv", text(SERIES)),
        ("atlas-A_relmat.dense.tsv", text(R)),
        ("atlas-A_relmat.csv", text(R, ["", *NUMBERS], NUMBERS, ",")),
        (
            "atlas-A_timeseries.tsv",
            ("Our scan\n\n" + text(SERIES, NAMES, delimiter=";").replace(".", ",")).encode("utf-16"),
        ),
        ("atlas-A_timeseries.tsv", text(np.r_[SERIES, np.full((3, 12), np.nan)]).replace("\n", "\t\r\n")),
        ("atlas-A_timeseries.tsv", text(np.r_[SERIES + 100, np.zeros((3, 12))], ["time", *NAMES], range(1, 44))),
        ("atlas-A_timeseries.csv", text(SERIES.T, ["", *range(40)], NAMES, ",")),
        ("atlas-A_relmat.tsv", text(R - np.eye(12))),
        ("atlas-A_relmat.tsv", text(np.triu(R))),
        ("atlas-A_relmat.tsv", text(np.where(np.tri(12, k=-1), R, np.nan)).replace("nan", "n/a")),
        ("atlas-A_relmat.tsv", text(Z)),
        ("atlas-A_relmat.tsv", text(Z + np.diag([np.inf] * 12))),
        ("atlas-A_relmat.tsv", text(np.cov(SERIES.T))),
    ],
    ids=lambda value: value if len(value) < 60 else "",
)
def test_every_pipelines_file_gives_the_same_connectome(tmp_path, name, content):
    write(tmp_path, name, content)
    np.testing.assert_allclose(read(tmp_path).matrix, R, atol=1e-4)


def test_time_series_are_preferred_runs_are_joined_and_confounds_are_no_signals(tmp_path):
    for name in ("desc-confounds_timeseries.tsv", "atlas-A_desc-confounds_timeseries.tsv"):
        write(tmp_path, name, text(SERIES[:, ::-1], NAMES))
    assert not ConnectomeFiles(Dataset(tmp_path)).by_atlas
    write(tmp_path, "atlas-A_relmat.tsv", text(0.5 * R))
    write(tmp_path, "run-1_atlas-A_timeseries.tsv", text(SERIES[:20] + 100))
    write(tmp_path, "run-2_atlas-A_timeseries.tsv", text(SERIES[20:] * 7))
    np.testing.assert_allclose(
        read(tmp_path).matrix, (np.corrcoef(SERIES[:20].T) + np.corrcoef(SERIES[20:].T)) / 2, atol=1e-4
    )


def test_a_weak_connectome_follows_its_datasets_convention(tmp_path):
    write(tmp_path, "atlas-A_relmat.tsv", text(np.arctanh(0.5 * R)))
    write(tmp_path, "atlas-A_relmat.tsv", text(Z), "sub-2")
    np.testing.assert_allclose(read(tmp_path).matrix, 0.5 * R + 0.5 * np.eye(12), atol=1e-4)


def test_constant_and_absent_parcels_are_missing_and_never_nan(tmp_path):
    series = SERIES.copy()
    series[:, 3], series[:, 5] = 7, np.nan
    write(tmp_path, "atlas-A_timeseries.tsv", text(series, NAMES).replace("nan", "n/a"))
    found = read(tmp_path)
    assert np.flatnonzero(~found.present).tolist() == [3, 5]
    assert found.matrix[[3, 5]].tolist() == np.eye(12)[[3, 5]].tolist()


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("timeseries", text(SERIES, NAMES)[:-30], "truncated or ragged"),
        ("timeseries", text(SERIES[:5]), "5 time points"),
        ("timeseries", text(SERIES, NAMES[:1] * 12), "names a region twice"),
        ("timeseries", text(np.tile(SERIES[:11], 101)), "the limit is 2 to 1,200"),
        ("relmat", text(R[:-1]), "not a square matrix"),
        ("relmat", text(SERIES[:12] / 20), "not symmetric"),
        ("relmat", text(np.abs(Z) * 900), "Is it structural"),
    ],
    ids=lambda value: value if len(value) < 30 else "",
)
def test_an_unusable_connectome_says_why(tmp_path, name, content, reason):
    write(tmp_path, f"atlas-A_{name}.tsv", content)
    with pytest.raises(UnusableScanError, match=reason):
        read(tmp_path)


def test_regions_are_aligned_by_label_or_refused_with_both_counts(tmp_path):
    order = RNG.permutation(12)[:11]
    write(tmp_path, "atlas-A_timeseries.tsv", text(SERIES[:, order], [NAMES[i].lower() for i in order]))
    found = read(tmp_path).on(codes(NAMES))
    np.testing.assert_allclose(found.matrix[np.ix_(order, order)], R[np.ix_(order, order)], atol=1e-4)
    assert found.present.sum() == 11

    gappy = [*range(1, 50), *range(51, 114)]
    assert align(range(1, 113), gappy) == list(range(112)), "a mere count from 1 goes by position"
    for have, wanted in ((range(1, 112), range(1, 113)), (range(1, 112), gappy), (range(500, 611), gappy)):
        with pytest.raises(RegionError, match="111 regions where 112"):
            align(have, wanted)


@pytest.mark.parametrize("label", [str, "Parcel{}".format, lambda number: str(number - 1)])
def test_numbered_regions_in_another_order_or_with_one_absent_are_aligned(tmp_path, label):
    order = [9, 10, 11, 0, 1, 2, 3, 5, 6, 7, 8]
    write(tmp_path, "atlas-A_timeseries.tsv", text(SERIES[:, order], [label(index + 1) for index in order]))
    found = read(tmp_path).on(range(1, 13))
    np.testing.assert_allclose(found.matrix[np.ix_(order, order)], R[np.ix_(order, order)], atol=1e-4)


def test_one_odd_file_changes_nobody_elses_convention_or_denoising(tmp_path):
    spoilt = np.where(np.abs(R) > 0.8, -999, R)
    for person, values in (("sub-1", R), ("sub-2", np.cov(SERIES.T)), ("sub-3", spoilt)):
        write(tmp_path, "atlas-A_desc-linear_relmat.tsv", text(values), person)
    for name in ("aroma", "partialcorrelation"):
        write(tmp_path, f"atlas-A_desc-{name}_relmat.tsv", text(R / 2))
    np.testing.assert_allclose(read(tmp_path).matrix, R, atol=1e-4)


def test_a_second_batch_adds_its_people_and_never_replaces_the_firsts(tmp_path):
    def batch(person, series, age):
        np.save(tmp_path / f"{person}.npy", series)
        (tmp_path / "people.csv").write_text(f"participant_id,age\n{person},{age}\n")
        how = {"atlas": "A", "regions": 12, "participants": tmp_path / "people.csv"}
        neurofed.import_connectomes(tmp_path / f"{person}.npy", out=tmp_path / "out", **how)

    for arguments in ((1, SERIES, 20), (2, SERIES[::-1], 30), (1, SERIES, 20)):
        batch(*arguments)
    with pytest.raises(neurofed.NeuroFedError, match="exists, with other values"):
        batch(1, -SERIES, 99)
    assert (tmp_path / "out/participants.tsv").read_text() == "participant_id\tage\nsub-1\t20\nsub-2\t30\n"


def parcels():
    return ParcelsAxis.from_brain_models(
        [(n, BrainModelAxis.from_surface([i], 12, "CortexLeft")) for i, n in enumerate(NAMES)]
    )


@pytest.mark.parametrize(
    ("ending", "save"),
    [
        ("_rois_cc200.1D", lambda path, series: path.write_text(text(series, [f"#{i + 1}" for i in NUMBERS]))),
        (".csv", lambda path, series: path.write_text(text(series.T, delimiter=","))),
        (".npy", lambda path, series: np.save(path, series)),
        (".mat", lambda path, series: savemat(path, {"ROISignals": series, "TR": 2})),
        (".ptseries.nii", lambda path, s: nib.Cifti2Image(s, (SeriesAxis(0, 1, len(s)), parcels())).to_filename(path)),
        (".pconn.nii", lambda path, s: nib.Cifti2Image(np.corrcoef(s.T), (parcels(), parcels())).to_filename(path)),
    ],
)
def test_other_layouts_are_imported_with_their_labels(tmp_path, ending, save):
    (tmp_path / "in").mkdir()
    for number, series in ((50004, SERIES), (50005, SERIES[:30])):
        save(tmp_path / "in" / f"Pitt_00{number}{ending}", series)
    (tmp_path / "in" / f"Pitt_0050006{ending}").write_bytes(b"")
    (tmp_path / "people.csv").write_text("row,SUB_ID,age\n1,50004,20\n2,50005,30\n3,50006,40\n")
    done = neurofed.import_connectomes(
        tmp_path / "in", atlas="A", out=tmp_path / "out", participants=tmp_path / "people.csv", id_column="sub_id"
    )

    assert (done.scans, done.excluded[0].subject) == (2, "sub-0050006")
    np.testing.assert_allclose(read(tmp_path / "out", "sub-0050004").matrix, R, atol=1e-4)
    assert neurofed.check(tmp_path / "out", label="age").label.mean == 25


def test_a_stack_takes_its_ids_from_the_table_and_a_square_guess_is_never_made(tmp_path):
    counts = np.round(np.abs(Z) * 900)
    savemat(tmp_path / "all.mat", {"sc": np.stack([counts, 2 * counts], -1)})
    (tmp_path / "people.tsv").write_text("participant_id\tage\nB\t20\nA\t30\n")
    how = {"atlas": "A", "out": tmp_path / "out"}
    neurofed.import_connectomes(tmp_path / "all.mat", participants=tmp_path / "people.tsv", structural=True, **how)
    np.testing.assert_array_equal(read(tmp_path / "out", "sub-A", structural=True).matrix, 2 * counts)

    np.save(tmp_path / "7.npy", SERIES)
    for file, message in (("all.mat", "one row for each"), ("7.npy", "40 × 12. Give --regions")):
        with pytest.raises(neurofed.NeuroFedError, match=message):
            neurofed.import_connectomes(tmp_path / file, **how)


def test_signals_are_extracted_from_bold_with_the_confounds_taken_out(tmp_path):
    rng, func = np.random.default_rng(1), tmp_path / "fmriprep/sub-1/func"
    func.mkdir(parents=True)
    signals, drift = rng.normal(size=(200, 3)), rng.normal(size=200)
    labels = np.repeat([5, 7, 9, 11], 8).reshape(8, 2, 2).astype(np.int16)
    bold = (signals + 3 * drift[:, None]).T.repeat(8, 0).reshape(6, 2, 2, 200)  # which does not reach region 11
    nib.save(nib.Nifti1Image(labels, np.eye(4)), tmp_path / "atlas.nii.gz")
    nib.save(
        nib.Nifti1Image(bold.astype(np.float32) + 100, np.eye(4)),
        func / "sub-1_task-rest_space-MNI152_desc-preproc_bold.nii.gz",
    )
    motion = [
        f"{kind}_{axis}{more}"
        for kind in ("trans", "rot")
        for axis in "xyz"
        for more in ("", "_derivative1", "_power2", "_derivative1_power2")
    ]
    confounds = np.c_[drift, rng.normal(size=(200, 26))]
    (func / "sub-1_task-rest_desc-confounds_timeseries.tsv").write_text(
        text(confounds, ["csf", "white_matter", "cosine00", *motion])
    )
    (func / "sub-1_task-rest_desc-confounds_timeseries.json").write_text("{}")
    neurofed.extract(
        tmp_path / "fmriprep", tmp_path / "out", atlas="A", volume=tmp_path / "atlas.nii.gz", progress=False
    )

    found = read(tmp_path / "out")
    assert (found.regions, found.present.tolist()) == (("5", "7", "9", "11"), [True, True, True, False])
    np.testing.assert_allclose(found.matrix[:3, :3], np.corrcoef(signals.T), atol=0.12)
