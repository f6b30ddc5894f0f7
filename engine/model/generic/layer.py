"""One of transformers' layers as a unit that any data-parallel mode can shard.

The layer's matrices are the scratch that all layers share. It is filled before the layer's forward and again before
its backward, so autograd holds no reference to the frozen bytes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from engine.kernels.attention.packed import attention_flops
from engine.layers.batch import DeviceBatch
from engine.layers.cache.storage import CacheCost, CacheShape
from engine.layers.context import LayerContext
from engine.layers.cost import PASSES_OVER_ACTIVATIONS, BatchShape, LayerCost, Work
from engine.layers.layer import DecoderLayer
from engine.weights.spec import ModelSpec
from engine.weights.store import LayerStore

_STATE_COLUMNS = 256  # of a recurrent layer's state, for each of the hidden state's


class AttentionFacts(NamedTuple):
    """What a model's config tells of its attention, for the estimate of its cost."""

    heads: int
    head_dim: int
    has_grouped_heads: bool
    is_eager: bool  # so it holds all its scores on any GPU


class GenericLayer(DecoderLayer):
    def __init__(self, spec: ModelSpec, attention: AttentionFacts, number: int, context: LayerContext) -> None:
        no_spare_columns = dict.fromkeys(spec.linears[number], 0)
        store = LayerStore(spec, number, no_spare_columns, context.storage, copies_all=True)
        super().__init__(number, store, context)
        self._spec = spec
        self._attention = attention

    def lend_scratch(self, module: nn.Module, device: torch.device) -> None:
        """Make the scratch the module's weights. It does not become a submodule: engines would shard those."""
        for name, matrix in self.store.scratch(device).items():
            linear = self.store.linears[name]
            # `data` has a version counter of its own, so autograd does not take a refill for a change.
            set_tensor(module, linear.parameter(name), linear.as_stored(matrix.data))

    def take_over(self, module: nn.Module, current_batch: Callable[[], DeviceBatch]) -> None:
        """From now on, the module's calls go through this unit."""
        original = module.forward

        def forward(*arguments: Any, **options: Any) -> Any:
            first = arguments[0] if arguments else options.pop("hidden_states")
            other_outputs: list[Any] = []

            def run(hidden: Tensor) -> Tensor:
                result = original(hidden, *arguments[1:], **options)
                if isinstance(result, Tensor):
                    return result
                if not other_outputs:
                    other_outputs.append(result[1:])
                return result[0]

            out = self(first, current_batch(), run)
            return (out, *other_outputs[0]) if other_outputs else out

        module.forward = forward

    def forward(self, hidden: Tensor, batch: DeviceBatch, run: Callable[[Tensor], Tensor]) -> Tensor:
        self._fill_scratch()
        if not torch.is_grad_enabled():
            return run(hidden)
        out = run(hidden) if batch.policies[self.number] == "keep" else checkpoint(run, hidden, use_reentrant=False)
        out.register_hook(lambda _: self._fill_scratch(in_backward=True))
        # An engine hooks the copy, and so gathers the weights before our hook reads them.
        return out.clone()

    def cost(self, shape: BatchShape) -> LayerCost:
        """What transformers' layers allocate is not known, so it is put high, from the widths of their matrices."""
        spec = self._spec
        context = self.context
        columns = 0.0
        for linear in self.store.linears.values():
            if linear.experts:
                columns += (linear.inputs + linear.rows / linear.experts) * spec.active_experts
            else:
                columns += linear.inputs + linear.rows
        activations = int(shape.tokens * (2 * context.dtype.itemsize * columns + 8 * spec.hidden))
        scores = shape.tokens * shape.longest_row * self._bytes_per_query_and_key()
        backward = activations // 2 + 2 * scores + self.store.decoding_bytes(context.in_triton)

        matmuls = Work(flops=2 * shape.tokens * spec.active_weights(self.number))
        q_width = self._attention.heads * self._attention.head_dim
        rest = Work(
            attention_flops(context.gpu, q_width, shape.tokens, shape.attended, window=None),
            PASSES_OVER_ACTIVATIONS * shape.tokens * columns * context.dtype.itemsize + 2 * self.store.traffic,
        )
        return LayerCost(
            kept=activations + scores,
            always_kept=0,
            backward=backward,
            recomputed_backward=activations + scores + backward,
            held_weights=0,
            work=matmuls * 2 + rest,
            recompute_work=matmuls + rest * 0.25,
        )

    def cache_cost(self, shape: CacheShape, prefill: BatchShape) -> CacheCost:
        """Put high too: k and v as wide as q, or a recurrent state. A new token has transformers copy a layer's."""
        attention = self._attention
        width = max(attention.heads * attention.head_dim, self._spec.hidden)
        keys_and_values = 2 * shape.tokens * width * self.context.dtype.itemsize
        state = 4 * shape.rows * width * _STATE_COLUMNS
        return CacheCost(keys_and_values + state, scratch=2 * (keys_and_values + state))

    def _bytes_per_query_and_key(self) -> int:
        """The mask, or every head's score and probability in fp32."""
        gpu = self.context.gpu
        dtype = self.context.dtype
        # On old GPUs and in fp32, torch's attention for grouped heads holds all its scores too.
        lacks_flash = gpu.capability is not None and (not gpu.bf16 or dtype == torch.float32)
        if self._attention.is_eager or (self._attention.has_grouped_heads and lacks_flash):
            return 8 * self._attention.heads
        return dtype.itemsize

    @torch.no_grad()
    def _fill_scratch(self, in_backward: bool = False) -> None:
        if self.layout.bytes:
            self.store.fetch(self.weights(in_backward), self.context.kernels)


def set_tensor(model: nn.Module, name: str, values: Tensor) -> None:
    """Replace a parameter or a buffer."""
    path, _, leaf = name.rpartition(".")
    owner = model.get_submodule(path)
    is_parameter = isinstance(getattr(owner, leaf), nn.Parameter)
    setattr(owner, leaf, nn.Parameter(values, requires_grad=False) if is_parameter else values)
