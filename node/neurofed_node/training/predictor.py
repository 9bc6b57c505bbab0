"""A network on this machine's best device, with weights that come and go as `Tensors`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from neurofed_common import extras
from neurofed_common.errors import SiteError
from neurofed_common.networks import PLUGIN
from neurofed_common.plan import Plan
from neurofed_common.tensors import Array, Tensors
from neurofed_common.v1.task_pb2 import FAILURE_INIT_MISMATCH
from neurofed_node.models import build_network
from neurofed_node.models.parts import head_name, trained_part
from neurofed_node.outputs import Floats
from neurofed_node.training import batches
from neurofed_node.training.exchange import from_torch, into_torch
from neurofed_node.training.learner import Progress
from neurofed_node.training.precision import Compute


class Predictor:
    def __init__(self, plan: Plan, compute: Compute | None = None, edges: int = 0) -> None:
        """`edges` is the length of a connectome's vector."""
        self.plan = plan
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(plan.seed)
            self.network = build_network(plan, edges)
        name, self.encode = trained_part(self.network, plan.transfer == "shallow")
        self.compute = compute or Compute.best(mixed=plan.training.precision == "auto" and not (self.encode or edges))
        if edges and not self.encode:  # so that each is read from the disk once, and not at every step
            self.encode = torch.nn.Identity()
        # A lab's own code may count on the usual memory layout.
        self.compute.adapt(self.network, relayout=not plan.model.startswith(PLUGIN)).eval()
        self.trained = self.network.get_submodule(name)
        self._state = self.trained.state_dict(prefix=f"{name}." if name else "")
        self._features: dict[Path, Tensor] = {}
        self.halvings = 0  # of the scans that pass through the network at once, after memory has run out

    def weights(self) -> Tensors:
        return from_torch(self._state, self.compute.device)

    def parameters(self) -> dict[str, Tensor]:
        """The tensors that gradients train."""
        named = self.network.named_parameters()
        return {name: weight for name, weight in named if weight.requires_grad and name in self._state}

    def load(self, weights: Tensors) -> None:
        into_torch(weights, self._state, self.compute.device)

    def start_from(self, weights: Tensors, keep_head: bool) -> None:
        head, state, given = head_name(self.network) + ".", self.network.state_dict(), extras.without(weights).arrays()
        for name in sorted(state.keys() | given.keys()):
            if keep_head or not name.startswith(head):
                wanted, found = (tuple(part[name].shape) if name in part else "nothing" for part in (state, given))
                if wanted != found:
                    raise SiteError(
                        FAILURE_INIT_MISMATCH, f'For "{name}", {self.plan.model} has {wanted}, and the weights {found}.'
                    )
                state[name].copy_(torch.from_numpy(given[name]))
            elif name in state:  # a new head first predicts the mean. A random one would undo the other layers
                state[name].zero_()
        if self.plan.transfer == "shallow":
            self._features.clear()

    def features(self, inputs: Sequence[Path]) -> Array:
        return next(self.inputs([inputs])).cpu().numpy()

    def substitute(self, features: Mapping[Path, Array]) -> None:
        self._features |= {path: torch.from_numpy(row).to(self.compute.device) for path, row in features.items()}

    def inputs(self, groups: Iterable[Sequence[Path]]) -> Iterator[Tensor]:
        """A batch for the trained part from each group. Whatever is frozen sees each scan once, and in eval mode."""
        if not self.encode:
            yield from batches.load(groups, self.compute.device)
            return
        for group in groups:
            for path in group:
                if path not in self._features:
                    with torch.no_grad():
                        self._features[path] = self.encode(next(batches.load([[path]], self.compute.device)))[0]
            yield torch.stack([self._features[path] for path in group])

    def predict(self, inputs: Sequence[Path], progress: Progress) -> Floats:
        """In float32: bfloat16 shifts ages by half a year."""
        size, outputs = max(1, self.plan.training.batch_size >> self.halvings), []
        groups = [inputs[first : first + size] for first in range(0, len(inputs), size)]
        self.trained.eval()
        with torch.no_grad():
            for batch in self.inputs(groups):
                outputs.append(self.trained(batch).flatten(1))
                progress(len(outputs) / len(groups))
        return torch.cat(outputs).double().cpu().numpy()
