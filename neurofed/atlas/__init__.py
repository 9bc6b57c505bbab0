"""Maps between atlases. Each function is the `neurofed atlas` command of the same name."""

from neurofed.atlas.experiments import experiment
from neurofed.atlas.maps import apply, fit, import_map, show

__all__ = ["apply", "experiment", "fit", "import_map", "show"]
