"""CPU time, memory and alignment of `neurofed preprocess`, beside ANTs, on the first scans of a BIDS folder.

Each scan gets a new process on one thread, so start-up counts for both. NeuroFed does its whole pipeline, from the
raw scan. ANTs does only N4 and the affine fit, on the brain that NeuroFed extracted.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import nibabel as nib
import numpy as np

from neurofed_common.grid import STANDARD
from neurofed_node.datasets.dataset import Dataset
from neurofed_node.preprocessing.records import preprocessed_file
from neurofed_node.preprocessing.template import template, template_file

ONE_THREAD = dict.fromkeys(("ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS", "OMP_NUM_THREADS"), "1")


def measured(*command):
    process = subprocess.Popen(list(map(str, command)), env=os.environ | ONE_THREAD, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return {"cpu_s": usage.ru_utime + usage.ru_stime, "peak_gb": usage.ru_maxrss / 1e6}


def correlations(path):
    image, reference = nib.load(path).get_fdata(), template(STANDARD).data
    inside = reference > 0.15 * reference.max()
    return {
        "r": np.corrcoef(image.ravel(), reference.ravel())[0, 1],
        "r_inside_brain": np.corrcoef(image[inside], reference[inside])[0, 1],
    }


def compare(data, scan, source, folder, ants_python):
    ours = measured(sys.executable, "-m", "neurofed", "preprocess", data, folder, "--participant-label", scan.person)
    aligned, brain, theirs = preprocessed_file(folder, scan, "T1w"), folder / "brain.nii.gz", folder / "ants.nii.gz"
    raw, mask = nib.load(source), nib.load(aligned.with_name(f"{scan.stem}_desc-brain_mask.nii.gz"))
    nib.save(nib.Nifti1Image(raw.get_fdata(dtype=np.float32) * mask.get_fdata(dtype=np.float32), raw.affine), brain)
    ants = measured(
        ants_python, Path(__file__).parent / "parties/ants_pipeline.py", brain, template_file(), aligned, theirs
    )
    return {"neurofed": ours | correlations(aligned), "ants": ants | correlations(theirs)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--ants-python", required=True)
    parser.add_argument("--scans", type=int, default=20)
    options = parser.parse_args()
    rows = []
    for scan, source in list(Dataset(options.data).anatomy("T1w").values.items())[: options.scans]:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(compare(options.data, scan, source, Path(folder), options.ants_python))
        print(
            scan, {side: np.round(list(figures.values()), 3).tolist() for side, figures in rows[-1].items()}, flush=True
        )
    means = {
        side: {name: round(float(np.mean([row[side][name] for row in rows])), 4) for name in figures}
        for side, figures in rows[0].items()
    }
    print(json.dumps({"ratio": round(means["ants"]["cpu_s"] / means["neurofed"]["cpu_s"], 1), **means}))


if __name__ == "__main__":
    main()
