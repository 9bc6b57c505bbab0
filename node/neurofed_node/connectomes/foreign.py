"""Connectomes in layouts that are not BIDS: text, NumPy, MATLAB and CIFTI."""

from pathlib import Path

import nibabel as nib
import numpy as np
from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError
from nibabel.wrapstruct import WrapStructError
from scipy.io import loadmat
from scipy.io.matlab import MatReadError

from neurofed_node.anatomy.volume import UnusableScanError
from neurofed_node.connectomes.tables import Table, read_table

TEXT = (".1d", ".csv", ".tsv", ".txt")
ENDINGS = (*TEXT, ".npy", ".mat", ".ptseries.nii", ".pconn.nii")


def _matlab(path: Path, variable: str) -> np.ndarray:
    arrays = {
        name: value
        for name, value in loadmat(path).items()
        if isinstance(value, np.ndarray) and value.dtype.kind in "fiu" and value.ndim > 1 and min(value.shape) > 1
    }
    if variable in arrays or (len(arrays) == 1 and not variable):
        return arrays[variable or next(iter(arrays))]
    raise UnusableScanError(
        f"{path.name} holds the matrices {', '.join(arrays) or 'none'}, so choose one with --variable"
    )


def read_foreign(path: Path, variable: str = "") -> Table:
    """As the file has it: any way round, and perhaps a stack of three dimensions."""
    name = path.name.casefold()
    try:
        if name.endswith(TEXT):
            try:
                return read_table(path, square=True)
            except UnusableScanError:
                return read_table(path)
        if name.endswith(".nii"):
            image = nib.Cifti2Image.from_filename(path)
            return Table(np.asarray(image.dataobj, np.float32), tuple(map(str, image.header.get_axis(1).name)))
        values = np.asarray(np.load(path) if name.endswith(".npy") else _matlab(path, variable), np.float32)
    except NotImplementedError:
        raise UnusableScanError(f"{path.name} is a MATLAB 7.3 file. Save it with -v7") from None
    except (
        ValueError,
        EOFError,
        OSError,
        AttributeError,
        MatReadError,
        ImageFileError,
        HeaderDataError,
        WrapStructError,
    ) as error:
        raise UnusableScanError(
            f"{path.name} is truncated or unreadable ({str(error).splitlines()[0][:100]})"
        ) from None
    if values.ndim not in (2, 3):
        raise UnusableScanError(
            f"{path.name} has the shape {values.shape}, which is neither a table nor a stack of matrices"
        )
    return Table(values, None)


def is_matrix(table: Table) -> bool:
    """Square, and either symmetric or one triangle. A square table of signals is neither."""
    values = np.nan_to_num(table.values, posinf=0, neginf=0)
    if values.shape[0] != values.shape[1]:
        return False
    return bool(
        np.allclose(values, values.T, atol=2e-3) or not np.triu(values, 1).any() or not np.tril(values, -1).any()
    )
