"""ANTs' default N4 and `AffineFast`, on a brain that is extracted already: BRAIN TEMPLATE GRID OUT."""

import sys

import ants

brain, template, grid = map(ants.image_read, sys.argv[1:4])
corrected = ants.n4_bias_field_correction(brain)
fit = ants.registration(template, corrected, "AffineFast", outprefix=sys.argv[4])
ants.image_write(ants.apply_transforms(grid, corrected, fit["fwdtransforms"]), sys.argv[4])
