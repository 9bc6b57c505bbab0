"""Reading one NIfTI scan, or saying why it cannot be used."""

import math
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, cast

import nibabel as nib
import numpy as np
from nibabel.affines import voxel_sizes
from nibabel.arrayproxy import ArrayProxy
from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError
from numpy.typing import NDArray

from neurofed_common.errors import NeuroFedError

MAX_VOXELS = 2**28  # a head at 0.4 mm
_MAX_NON_FINITE_SHARE = 0.95  # some tools write NaN all round the brain
_BLANK_COMPRESSION = 150  # gzip shrinks a constant image at least 200 times, and a stripped brain 60 at most
_SAMPLE_BYTES = 2**16
_MM_PER_UNIT = {"meter": 1000.0, "micron": 0.001}
_HEAD_MM = (40, 1000)  # a field of view outside this range means that the header's units are wrong

Voxels = NDArray[np.float32]
Affine = NDArray[np.float64]


class UnusableScanError(NeuroFedError):
    """The message completes "Skipped sub-01: ..."."""


class Volume(NamedTuple):
    """Intensities with axes closest to RAS, and background at zero. The affine maps voxels to millimetres."""

    data: Voxels
    affine: Affine
    note: str | None = None  # what was mended in reading it

    @property
    def voxel_ml(self) -> float:
        return float(abs(np.linalg.det(self.affine))) / 1000


def _affine(image: nib.Nifti1Image) -> Affine:
    forms = [form for form, code in (image.get_sform(coded=True), image.get_qform(coded=True)) if code]
    forms = [form for form in forms if np.isfinite(form).all() and np.linalg.det(form)]
    if not forms:
        raise UnusableScanError("its header has neither a valid qform nor a valid sform, so left and right are unknown")
    if len({np.linalg.det(form) > 0 for form in forms}) > 1:
        raise UnusableScanError("its qform and sform disagree on left and right")
    scale = _MM_PER_UNIT.get(image.header.get_xyzt_units()[0], 1.0)
    return np.asarray(np.diag([scale, scale, scale, 1.0]) @ forms[0])


@contextmanager
def _opened(path: Path) -> Iterator[tuple[nib.Nifti1Image, Affine]]:
    """Checks all that the header can tell, before any voxel is decoded."""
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
        if not _HEAD_MM[0] <= (extent := float((voxel_sizes(affine) * image.shape[:3]).max())) <= _HEAD_MM[1]:
            raise UnusableScanError(f"its header says that it spans {extent:g} mm, which no head scan does")
        yield image, affine
    except (OSError, EOFError, ValueError, TypeError, KeyError, zlib.error, ImageFileError, HeaderDataError) as error:
        raise UnusableScanError(f"{path.name} is truncated or unreadable ({str(error).splitlines()[0]})") from None


def glance_at(path: Path) -> None:
    """Raises nearly all that `read_volume` would, in a millisecond: only a file that looks cut or blank is decoded."""
    with _opened(path) as (image, _), path.open("rb") as file:
        size, voxel_bytes = path.stat().st_size, math.prod(image.shape) * image.get_data_dtype().itemsize
        whole = cast(ArrayProxy, image.dataobj).offset + voxel_bytes
        if path.suffix == ".gz":  # which ends with its decoded size
            file.seek(-4, os.SEEK_END)
            sound = int.from_bytes(file.read(), "little") == whole % 2**32 and size > whole / _BLANK_COMPRESSION
        else:
            file.seek(whole - voxel_bytes // 2)
            sound = size >= whole and len(set(file.read(_SAMPLE_BYTES))) > 8
    if not sound:
        read_volume(path)


def read_volume(path: Path) -> Volume:
    with _opened(path) as (image, affine):
        stored = image.get_fdata(dtype=np.float32).reshape(image.shape[:3])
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
    unknown = known.size - np.count_nonzero(known)
    return Volume(data, affine, f"{unknown:,} NaN or infinite voxels count as background" if unknown else None)
