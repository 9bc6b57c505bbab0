"""N4 bias field correction (Tustison et al. 2010)."""

import numpy as np
import SimpleITK as sitk

from neurofed_node.anatomy.volume import Volume
from neurofed_node.preprocessing.itk import shrunk, to_image

_VOXEL_MM = 6  # the field is smooth, and N4's time goes with the number of voxels
_ITERATIONS = (20, 20, 20)


def unbiased(brain: Volume) -> Volume:
    """`brain` is zero outside its mask."""
    image = to_image(brain)
    inside = shrunk(sitk.Cast(image > 0, sitk.sitkFloat32), _VOXEL_MM) > 0.95
    n4 = sitk.N4BiasFieldCorrectionImageFilter()
    n4.SetMaximumNumberOfIterations(_ITERATIONS)
    n4.Execute(shrunk(image, _VOXEL_MM), inside)
    field = sitk.GetArrayFromImage(n4.GetLogBiasFieldAsImage(image)).T
    return brain._replace(data=brain.data * np.exp(-field))
