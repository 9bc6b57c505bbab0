"""The edges that a connectome model leans on."""

from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from neurofed.record import Record
from neurofed_common.plan_parts import Connectomes
from neurofed_common.regions import LARGEST_NUMBER, MapNotes, codes
from neurofed_node.report.look import COLOURS, WIDTH, styled, svg

SHOWN = 15


class Edges(NamedTuple):
    regions: list[str]
    weights: np.ndarray  # regions × regions, for the first label, or for its last class against the others

    @classmethod
    def of(cls, record: Record) -> "Edges | None":
        """An MLP's are the product of its layers: its slope if every unit were active."""
        plan, arrays = record.plan, record.model.tensors.arrays()
        if not isinstance(plan.input, Connectomes) or plan.model not in ("ridge", "mlp"):
            return None
        slopes = arrays["weight" if plan.model == "ridge" else "8.weight"][: plan.labels[0].outputs]
        for layer in (4, 0) if plan.model == "mlp" else ():
            gains = arrays[f"{layer + 1}.weight"] / np.sqrt(arrays[f"{layer + 1}.running_var"] + 1e-5)
            slopes = (slopes * gains) @ arrays[f"{layer}.weight"]
        slope = slopes[-1] - slopes[:-1].mean(0) if len(slopes) > 1 else slopes[0] * record.run.scales[0].factor
        labels = MapNotes.of(record.files[0].notes, "The map").target_regions if plan.maps else ()
        names, regions = dict(zip(codes(labels), labels, strict=True)), record.model.notes["preprocessing"]["regions"]
        weights = np.zeros((len(regions),) * 2)
        weights[np.triu_indices(len(regions), 1)] = slope
        shown = [
            names.get(code, str(code) if code < LARGEST_NUMBER else f"region {place + 1}")
            for place, code in enumerate(regions)
        ]
        return cls(shown, weights + weights.T)

    def strongest(self, count: int) -> list[dict[str, object]]:
        ones, others = np.unravel_index(
            np.argsort(-np.abs(np.triu(self.weights)), axis=None)[:count], self.weights.shape
        )
        return [
            {
                "region": self.regions[one],
                "other_region": self.regions[other],
                "weight": float(self.weights[one, other]),
            }
            for one, other in zip(ones, others, strict=True)
            if one < other
        ]

    @styled
    def figure(self, synthetic: bool) -> str:
        figure = Figure(figsize=(WIDTH, 3.9))
        left, right = figure.subplots(1, 2, width_ratios=(1.3, 1))
        reach, side = float(np.percentile(np.abs(self.weights), 99.5)) or 1, len(self.regions) + 0.5
        image = left.imshow(
            self.weights, "RdBu_r", vmin=-reach, vmax=reach, extent=(0.5, side, side, 0.5), interpolation="none"
        )
        figure.colorbar(image, label="Weight", shrink=0.8)
        left.set(xlabel="Region, by its place in the atlas", title="Every edge" + " (synthetic data)" * synthetic)
        top = self.strongest(SHOWN)
        weights = np.array([edge["weight"] for edge in top], float)
        right.barh(range(len(top)), weights, color=np.where(weights > 0, COLOURS[5], COLOURS[0]))
        right.set_yticks(range(len(top)), [f"{edge['region']!s:.22} – {edge['other_region']!s:.22}" for edge in top])
        right.set(xlabel="Weight", title="The strongest", ylim=(len(top) - 0.5, -0.5))
        right.locator_params("x", nbins=4)
        return svg(figure)
