"""The models that a plan can name. The coordinator checks a plan against this, and builds none of them."""

import re

from neurofed_common.text import suggest

PLUGIN = "plugin:"
PLUGIN_GROUP = "neurofed.models"  # of entry points
MAX_RIDGE_ROUNDS = 20  # every round's fit says more about the site's people

# Each with the fewest voxels a side that it can take.
OWN = {"sfcn": 16, "morphometry": 16, "ridge": 16}
MONAI = {
    **{f"densenet{depth}": 32 for depth in (121, 169, 201, 264)},
    **{f"resnet{depth}": 32 for depth in (10, 18, 34, 50, 101)},
    **{f"seresnet{depth}": 64 for depth in (50, 101)},
    **{f"seresnext{depth}": 64 for depth in (50, 101)},
    **{f"efficientnet-b{size}": 64 for size in range(5)},
}
SMALLEST_SIDE = OWN | MONAI
FOR_CONNECTOMES = ("ridge", "mlp")


def model_name(typed: str) -> str:
    """`DenseNet121` and `monai:densenet121` both mean `densenet121`."""
    if typed.startswith(PLUGIN):
        if not re.fullmatch(r"[\w.-]+", name := typed.removeprefix(PLUGIN).strip()):
            raise ValueError(f"expected {PLUGIN}NAME, but got {typed!r}.")
        return PLUGIN + name
    name = typed.casefold().removeprefix("monai:")
    if name not in (known := {*SMALLEST_SIDE, *FOR_CONNECTOMES}):
        raise ValueError(f'unknown model "{typed}". {suggest(name, sorted(known))} A lab\'s own is {PLUGIN}NAME.')
    return name
