"""Small generated BIDS folders."""

import nibabel as nib
import numpy as np

GRID = {"modality": "T1w", "preprocess": "none", "voxel_mm": 10, "shape": [16, 16, 16]}


def plan(**keys):
    return {"name": "test", "input": GRID, "label": "age", "model": "sfcn", "rounds": 2} | keys


def head(age=50.0, seed=0):
    """A lopsided ball, with a dark core that grows with age. Its voxels are 8 mm."""
    x, y, z = np.ogrid[-9.3:10.7, -10.6:11.4, -8.2:9.8]
    radius = np.sqrt(x**2 + (y / 1.2) ** 2 + z**2)
    tissue = (radius < 7) * (100 + 4 * x + 2 * y + z) * (1 - 0.8 / (1 + np.exp(2 * (radius - age / 18))))
    return (tissue * np.random.default_rng(seed).normal(1, 0.02, tissue.shape)).astype(np.float32)


def image(data=None, affine=None):
    return nib.Nifti1Image(head() if data is None else data, np.diag([8.0, 8, 8, 1]) if affine is None else affine)


def write_scan(root, person, scan=None, session=None, entities="", extension=".nii.gz", suffix="T1w"):
    name = "_".join(filter(None, [person, session, entities, suffix])) + extension
    path = root.joinpath(*filter(None, [person, session, "anat", name]))
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(image() if scan is None else scan, path)
    return path


def write_site(root, people=30, seed=0, prefix="sub-"):
    """Returns each person's age."""
    rng = np.random.default_rng(seed)
    ages = {f"{prefix}{index:03d}": round(rng.uniform(20, 80), 1) for index in range(people)}
    for index, (person, age) in enumerate(ages.items()):
        write_scan(root, person, image(head(age, seed * 1000 + index)))
    rows = "".join(f"{person}\t{age}\tF\n" for person, age in ages.items())
    (root / "participants.tsv").write_text("participant_id\tage\tsex\n" + rows)
    return ages
