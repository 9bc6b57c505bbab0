"""One session's scans, from their files to the derivative's."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from numpy.typing import NDArray

from neurofed_common.files import replacing
from neurofed_common.grid import Grid
from neurofed_node.anatomy.grid import affine_of, coarsen
from neurofed_node.anatomy.volume import Affine, UnusableScanError, read_volume
from neurofed_node.datasets.bids import Scan
from neurofed_node.preprocessing import quality
from neurofed_node.preprocessing.pictures import draw
from neurofed_node.preprocessing.pipeline import Aligned, align_contrast, align_t1w
from neurofed_node.preprocessing.recipe import first_grid
from neurofed_node.preprocessing.records import Origin, Record, Verdict, picture_file, preprocessed_file

_SCANNER, _MNI = 1, 4  # NIfTI's codes for a space


def _save(path: Path, data: NDArray[Any], affine: Affine, space: int, sidecar: Mapping[str, object]) -> None:
    image = nib.Nifti1Image(data, None)
    image.set_sform(affine, space)
    image.header.set_zooms(nib.affines.voxel_sizes(affine))
    image.header.set_xyzt_units("mm")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_name(path.name.replace(".nii.gz", ".json")).write_text(json.dumps(sidecar, indent=1))
    with replacing(path) as draft:
        nib.save(image, draft)


def _save_mask(root: Path, scan: Scan, mask: NDArray[np.bool_], affine: Affine, source: Path) -> None:
    """With the source's own order of axes, so that the two match voxel for voxel."""
    stored = nib.orientations.io_orientation(nib.load(source).affine)  # type: ignore[attr-defined]
    back = nib.orientations.ornt_transform(nib.orientations.axcodes2ornt("RAS"), stored)
    image = nib.Nifti1Image(mask.astype(np.uint8), affine).as_reoriented(back)
    path = scan.folder(root, "anat") / f"{scan.stem}_desc-brain_mask.nii.gz"
    _save(path, np.asarray(image.dataobj), image.affine, _SCANNER, {"Type": "Brain", "Sources": [_uri(scan, source)]})


def _uri(scan: Scan, source: Path) -> str:
    return f"bids:raw:{scan.folder(Path(), 'anat') / source.name}"


def preprocess_session(root: Path, scan: Scan, sources: Mapping[str, Path], grid: Grid) -> Record:
    """`sources` has the T1w first. A scan that fails quality control gets a picture, and no image."""
    verdicts, first = {}, first_grid(grid)
    t1w: Aligned | None = None
    for contrast, source in sources.items():
        origin = Origin.of(source)
        try:
            volume = read_volume(source)
            if contrast == "T1w":
                aligned, mask = align_t1w(volume, first)
                verdict = quality.judge_t1w(aligned.data, first, aligned.from_template, mask.sum() * volume.voxel_ml)
            elif t1w:
                aligned = align_contrast(volume, t1w, first)
                verdict = quality.judge_contrast(aligned.data, t1w.data, first)
            else:
                raise UnusableScanError("its T1w cannot be used")
        except UnusableScanError as error:
            verdicts[contrast] = Verdict(origin=origin, failure=str(error))
            continue
        verdicts[contrast] = Verdict(origin=origin, note=volume.note, **verdict._asdict())
        draw(aligned.data, first).save(picture_file(root, scan, contrast), quality=85)
        if verdict.failure:
            continue
        if contrast == "T1w":
            t1w = aligned
            _save_mask(root, scan, mask, volume.affine, source)
        sidecar = {
            "SkullStripped": True,
            "Sources": [_uri(scan, source)],
            "QualityScore": verdict.score,
            "TemplateToSource": aligned.from_template.round(6).tolist(),
        }
        data = np.round(coarsen(aligned.data, first, grid)).astype(np.int16)
        _save(preprocessed_file(root, scan, contrast), data, affine_of(grid), _MNI, sidecar)
    return Record(person=scan.person, session=scan.session, verdicts=verdicts)
