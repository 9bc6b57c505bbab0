"""Regional signals from preprocessed BOLD, through nilearn's maskers."""

import warnings
import zlib
from pathlib import Path

import nibabel as nib
import numpy as np
from nibabel.filebasedimages import ImageFileError
from nilearn.interfaces.fmriprep import load_confounds_strategy
from nilearn.maskers import NiftiLabelsMasker, NiftiMapsMasker

from neurofed_common.errors import NeuroFedError
from neurofed_common.regions import numbered
from neurofed_node.anatomy.volume import UnusableScanError
from neurofed_node.connectomes.tables import Table, require_size
from neurofed_node.datasets import bids

STRATEGIES = ("simple", "scrubbing", "compcor", "none")


def is_bold(path: Path) -> bool:
    return path.name.endswith(("_desc-preproc_bold.nii.gz", "_desc-preproc_bold.nii")) and bids.entities(path).get(
        "space", "T1w"
    ) not in ("T1w", "anat")


class Extractor:
    def __init__(self, volume: Path, denoise: str) -> None:
        if denoise not in STRATEGIES:
            raise NeuroFedError(f"--denoise is one of nilearn's {', '.join(STRATEGIES[:-1])}, or none.")
        try:
            self._atlas = nib.funcs.squeeze_image(nib.load(volume))
        except ImageFileError:
            raise NeuroFedError(f"{volume} is not a NIfTI image. Give the atlas's volume.") from None
        self._denoise, self._has_maps = denoise, self._atlas.ndim == 4
        numbers = () if self._has_maps else np.unique(self._atlas.get_fdata())
        self._regions = numbered(self._atlas.shape[3]) if self._has_maps else tuple(f"{n:.0f}" for n in numbers if n)
        require_size(len(self._regions), volume)

    def signals(self, bold: Path) -> Table:
        """A region that the scan does not cover is missing."""
        masker = (NiftiMapsMasker if self._has_maps else NiftiLabelsMasker)(self._atlas, standardize=None)
        try:
            with warnings.catch_warnings(action="ignore"):  # of uncovered regions
                confounds, kept = (
                    (None, None) if self._denoise == "none" else load_confounds_strategy(str(bold), self._denoise)
                )
                signals = masker.fit_transform(bold, confounds=confounds, sample_mask=kept)
        except (ValueError, TypeError, OSError, EOFError, zlib.error, ImageFileError) as error:
            cure = "; --denoise none needs no confounds" * ("confound" in str(error))
            raise UnusableScanError(
                f"{bold.name} cannot be used ({' '.join(str(error).split())[:150]}){cure}"
            ) from None
        if self._has_maps:
            return Table(signals, None)
        values = np.full((len(signals), len(self._regions)), np.nan, np.float32)
        for column, number in masker.region_ids_.items():
            if column != "background":
                values[:, self._regions.index(f"{number:.0f}")] = signals[:, column]
        return Table(values, self._regions)
