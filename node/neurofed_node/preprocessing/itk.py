"""Between volumes and SimpleITK's images. The images keep our RAS millimetres, so none may be saved by SimpleITK."""

import numpy as np
import SimpleITK as sitk
from nibabel.affines import voxel_sizes

from neurofed_node.anatomy.volume import Volume

# Scans run side by side, so that a result does not depend on the number of cores.
sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
sitk.ProcessObject.SetGlobalWarningDisplay(False)


def to_image(volume: Volume) -> sitk.Image:
    image, sizes = sitk.GetImageFromArray(volume.data.T), voxel_sizes(volume.affine)
    image.SetSpacing(sizes.tolist())
    image.SetDirection((volume.affine[:3, :3] / sizes).ravel().tolist())
    image.SetOrigin(volume.affine[:3, 3].tolist())
    return image


def shrunk(image: sitk.Image, voxel_mm: float) -> sitk.Image:
    """Blocks of voxels averaged, to about this size."""
    factors = np.clip(
        np.round(voxel_mm / np.array(image.GetSpacing())), 1, np.maximum(1, np.array(image.GetSize()) // 4)
    )
    smaller: sitk.Image = sitk.BinShrink(image, factors.astype(int).tolist())
    return smaller
