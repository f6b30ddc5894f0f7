"""One of transformers' layers as a unit that any data-parallel mode can shard.

The layer's matrices are the scratch that all layers share. It is filled before the layer's forward and again before
its backward, so autograd holds no reference to the frozen bytes.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from engine.layers.layer import Policy
from engine.weights.store import DecodedLayer
from engine.weights.unit import FrozenUnit


class GenericBlock(FrozenUnit):
    def __init__(self, provider: DecodedLayer, layer: nn.Module) -> None:
        """`layer` does not become a submodule: engines would shard its parameters."""
        super().__init__()
        self.provider, self.layout = provider, provider.layout
        self.policy: Policy = "keep"
        for name, joined in provider.products.items():
            # `data` has a version counter of its own, so autograd does not take a refill for a change.
            matrix = provider.decoding.scratch.get(name, provider.shapes[name]).data
            set_tensor(layer, joined.parameter(name), joined.as_stored(matrix))

    def read(self, buffer: Tensor) -> None:
        self.provider.read(buffer)

    def take_over(self, layer: nn.Module) -> None:
        """From now on, the layer's calls go through this unit."""
        original = layer.forward

        def forward(*arguments: Any, **options: Any) -> Any:
            first = arguments[0] if arguments else options.pop("hidden_states")
            extras: list[Any] = []

            def run(hidden: Tensor) -> Tensor:
                result = original(hidden, *arguments[1:], **options)
                if not isinstance(result, Tensor) and not extras:
                    extras.append(result[1:])
                return result if isinstance(result, Tensor) else result[0]

            out = self(first, run)
            return (out, *extras[0]) if extras else out

        layer.forward = forward

    def forward(self, hidden: Tensor, run: Callable[[Tensor], Tensor]) -> Tensor:
        self._fill()
        if not torch.is_grad_enabled():
            return run(hidden)
        out = run(hidden) if self.policy == "keep" else checkpoint(run, hidden, use_reentrant=False)
        out.register_hook(lambda _: self._fill())
        # An engine hooks the copy, and so gathers the weights before our hook reads them.
        return out.clone()

    @torch.no_grad()
    def _fill(self) -> None:
        if self.layout.bytes:
            self.provider.fetch(self.weights())


def set_tensor(model: nn.Module, name: str, values: Tensor) -> None:
    """Replace a parameter or a buffer."""
    path, _, leaf = name.rpartition(".")
    owner = model.get_submodule(path)
    is_parameter = isinstance(getattr(owner, leaf), nn.Parameter)
    setattr(owner, leaf, nn.Parameter(values, requires_grad=False) if is_parameter else values)
