"""Between torch's tensors and the flat payload that travels, with one copy to or from the device."""

from collections.abc import Mapping

import torch
from torch import Tensor

from neurofed_common.tensors import Layout, Spec, Tensors


def layout_of(state: Mapping[str, Tensor]) -> Layout:
    return Layout.sorted(
        Spec(name, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape)) for name, tensor in state.items()
    )


def _views(layout: Layout, payload: Tensor) -> dict[str, Tensor]:
    return {
        spec.name: part.view(getattr(torch, spec.dtype)).view(spec.shape)
        for spec, part in zip(layout.specs, payload.split([spec.nbytes for spec in layout.specs]), strict=True)
    }


def from_torch(state: Mapping[str, Tensor], device: torch.device) -> Tensors:
    layout = layout_of(state)
    payload = torch.empty(layout.nbytes, dtype=torch.uint8, device=device)
    for name, view in _views(layout, payload).items():
        view.copy_(state[name])
    return Tensors(layout, payload.cpu().numpy())


def into_torch(tensors: Tensors, state: Mapping[str, Tensor], device: torch.device) -> None:
    """Copy in place, so that each tensor keeps its layout, and its address in a CUDA graph."""
    layout_of(state).require_same(tensors.layout)
    for name, view in _views(tensors.layout, torch.from_numpy(tensors.payload).to(device)).items():
        state[name].copy_(view)
