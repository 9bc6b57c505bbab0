"""Reading one NIfTI scan, or saying why it cannot be used."""

import math
import zlib
from pathlib import Path
from typing import NamedTuple

import nibabel as nib
import numpy as np
from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError
from numpy.typing import NDArray

from neurofed_common.errors import NeuroFedError

MAX_VOXELS = 2**28  # a head at 0.4 mm
_MAX_NON_FINITE_SHARE = 0.95  # some tools write NaN all round the brain
_MM_PER_UNIT = {"meter": 1000.0, "micron": 0.001}


class UnusableScanError(NeuroFedError):
    """The message completes "Skipped sub-01: ..."."""


class Volume(NamedTuple):
    """Intensities with axes closest to RAS, and background at zero. The affine maps voxels to millimetres."""

    data: NDArray[np.float32]
    affine: NDArray[np.float64]


def _affine(image: nib.Nifti1Image) -> NDArray[np.float64]:
    forms = [form for form, code in (image.get_sform(coded=True), image.get_qform(coded=True)) if code]
    forms = [form for form in forms if np.isfinite(form).all() and np.linalg.det(form)]
    if not forms:
        raise UnusableScanError("its header has neither a valid qform nor a valid sform, so left and right are unknown")
    if len({np.linalg.det(form) > 0 for form in forms}) > 1:
        raise UnusableScanError("its qform and sform disagree on left and right")
    scale = _MM_PER_UNIT.get(image.header.get_xyzt_units()[0], 1.0)
    return np.asarray(np.diag([scale, scale, scale, 1.0]) @ forms[0])


def read_volume(path: Path) -> Volume:
    if not path.exists():
        raise UnusableScanError(f"{path.name} is a link to nothing. If this is a DataLad dataset, run `datalad get`")
    try:
        image = nib.load(path)
        if not isinstance(image, nib.Nifti1Image):  # which NIfTI-2 images also are
            raise UnusableScanError(f"{path.name} is not a NIfTI volume")
        if len(image.shape) < 3 or min(image.shape[:3]) < 2 or math.prod(image.shape[3:]) != 1:
            raise UnusableScanError(f"its shape is {image.shape}, which is not one 3D volume")
        if math.prod(image.shape) > MAX_VOXELS:
            raise UnusableScanError(f"its shape is {image.shape}, over the limit of {MAX_VOXELS:,} voxels")
        affine = _affine(image)
        stored = image.get_fdata(dtype=np.float32).reshape(image.shape[:3])
    except (OSError, EOFError, ValueError, TypeError, KeyError, zlib.error, ImageFileError, HeaderDataError) as error:
        raise UnusableScanError(f"{path.name} is truncated or unreadable ({str(error).splitlines()[0]})") from None

    orientation = nib.orientations.io_orientation(affine)
    affine = affine @ nib.orientations.inv_ornt_aff(orientation, stored.shape)
    data = np.array(nib.orientations.apply_orientation(stored, orientation), np.float32, order="C")
    known = np.isfinite(data)
    if known.mean() < 1 - _MAX_NON_FINITE_SHARE:
        raise UnusableScanError("nearly all its voxels are NaN or infinite")
    corners = data[np.ix_(*[[0, -1]] * 3)]
    data -= np.median(np.nan_to_num(corners, nan=0, posinf=0, neginf=0))
    data[~known] = 0
    if not (data > 0).any():
        raise UnusableScanError("it is blank")
    return Volume(data, affine)
