"""The `[vocabulary, hidden]` weight of the embedding or the LM head, some or all of whose rows may train."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from engine.adapters.buffer import Adapters
from engine.adapters.lora import a_name, b_name
from engine.adapters.vocabulary import Vocabulary
from engine.layers.batch import DeviceBatch
from engine.layers.context import LayerContext
from engine.weights.spec import ModelSpec
from engine.weights.unit import BufferLayout, FrozenUnit

T = TypeVar("T")


def embedding_layout(vocabulary: Vocabulary, hidden: int, dtype: torch.dtype) -> BufferLayout:
    """Nothing is frozen if every row trains."""
    return BufferLayout({} if vocabulary.all_trained else {"weight": ((vocabulary.size, hidden), dtype)})


class EmbeddingWeight(FrozenUnit):
    """Callers pass it a function of the weight, so that the weight is only touched inside this unit's forward."""

    def __init__(
        self, module: str, spec: ModelSpec, vocabulary: Vocabulary, dtype: torch.dtype, device: torch.device
    ) -> None:
        super().__init__(embedding_layout(vocabulary, spec.hidden, dtype))
        self.trains = bool(vocabulary.trained)
        self._padding_id = spec.padding_id
        if self.trains:
            self._rows_name = vocabulary.rows_name(module)
            self._trained_ids = torch.tensor(vocabulary.trained, dtype=torch.int64, device=device)
            span = slice(vocabulary.trained[0], vocabulary.trained[-1] + 1)
            # A slice takes columns of the logits without a copy.
            self._trained_index: Any = span if span.stop - span.start == len(self._trained_ids) else self._trained_ids

    def write(self, stored: Tensor, buffer: Tensor) -> None:
        """Fill a buffer of this layout. Any rows beyond the stored ones train, and are written at each use."""
        self.layout.views(buffer)["weight"][: len(stored)].copy_(stored)

    def forward(self, use: Callable[[Tensor, slice, DeviceBatch], T], batch: DeviceBatch) -> list[T]:
        """Call `use` for each adapter's part of the micro-batch, with the weight as that adapter has trained it."""
        if not self.layout.bytes:
            return [use(part.adapters.rows[self._rows_name], tokens, part) for tokens, part in batch.each_adapter()]
        weight = self.layout.views(self.weights())["weight"]
        results = []
        for tokens, part in batch.each_adapter():
            if self.trains:
                weight[self._trained_index] = part.adapters.rows[self._rows_name]
            results.append(use(weight, tokens, part))
        return results

    def add_lookup_gradient(self, batch: DeviceBatch, grad: Tensor) -> None:
        for tokens, part in batch.each_adapter():
            ids = part.ids
            rows = torch.searchsorted(self._trained_ids, ids.long()).clamp(max=len(self._trained_ids) - 1)
            trains = self._trained_ids[rows] == ids
            if self._padding_id is not None:
                trains &= ids != self._padding_id
            gradient = part.adapters.row_gradients[self._rows_name]
            gradient.index_add_(0, rows, torch.where(trains[:, None], grad[tokens], 0).float())

    def add_matmul_gradient(self, adapters: Adapters, d_logits: Tensor, inputs: Tensor) -> None:
        if self.trains:
            adapters.row_gradients[self._rows_name].add_(d_logits[:, self._trained_index].T @ inputs)


def concatenated(parts: Sequence[Tensor]) -> Tensor:
    """Without a copy if there is only one."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


def embed_kept_bytes(spec: ModelSpec, context: LayerContext, tokens: int) -> int:
    """Autograd keeps the rows that were looked up. That costs nothing if they are the first layer's input."""
    is_adapted = spec.embedding in context.adapted
    if spec.embedding_scale == 1 and context.stream_dtype == context.dtype and not is_adapted:
        return 0
    rows_of_a = 4 * tokens * context.lora.rank_of(spec.embedding) if is_adapted else 0
    return tokens * spec.hidden * context.dtype.itemsize + rows_of_a


def embed(batch: DeviceBatch, weight: EmbeddingWeight, spec: ModelSpec, dtype: torch.dtype) -> Tensor:
    """Returns the residual stream, in `dtype`."""
    rows = concatenated(weight(lambda values, _, part: values[part.ids], batch))
    # Layers take part in backward only if their input does, and sharding engines hang their hooks on it.
    rows.requires_grad_(torch.is_grad_enabled())
    if weight.trains and rows.requires_grad:
        rows.register_hook(lambda grad: weight.add_lookup_gradient(batch, grad))
    hidden = rows.to(dtype)
    parts = [part for _, part in batch.each_adapter()]
    if any(spec.embedding in part.adapters for part in parts):
        hidden = (hidden + concatenated([_lora_update(part, spec) for part in parts])).to(dtype)
    if spec.embedding_scale == 1:
        return hidden
    # The scale is rounded, as it was when the model was trained.
    return hidden * torch.tensor(spec.embedding_scale, dtype=dtype, device="cpu").item()


def _lora_update(batch: DeviceBatch, spec: ModelSpec) -> Tensor:
    adapters = batch.adapters
    if spec.embedding not in adapters:
        return adapters.flat.new_zeros(len(batch.ids), spec.hidden)
    a = adapters.parameters[a_name(spec.embedding, embedding=True)]
    b = adapters.parameters[b_name(spec.embedding, embedding=True)]
    return torch.nn.functional.embedding(batch.ids, a.T, spec.padding_id) @ b.T * adapters.lora.scale_of(spec.embedding)
