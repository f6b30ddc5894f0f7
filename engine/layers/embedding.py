"""The `[vocabulary, hidden]` weight of the embedding or the LM head, some or all of whose rows may train."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from engine.adapters.buffer import Adapters
from engine.adapters.lora import a_name, b_name
from engine.adapters.vocabulary import Vocabulary
from engine.layers.context import LayerContext
from engine.weights.spec import ModelSpec
from engine.weights.unit import BufferLayout, FrozenUnit

T = TypeVar("T")


class TrainedRows(NamedTuple):
    values: Tensor  # in the compute type; refreshed from the fp32 copy after each step
    gradient: Tensor  # fp32

    @staticmethod
    def bytes_per_value(dtype: torch.dtype) -> int:
        return dtype.itemsize + 4


def embedding_layout(vocabulary: Vocabulary, hidden: int, dtype: torch.dtype) -> BufferLayout:
    """Nothing is frozen if every row trains."""
    return BufferLayout({} if vocabulary.all_trained else {"weight": ((vocabulary.size, hidden), dtype)})


class EmbeddingWeight(FrozenUnit):
    """Callers pass it a function of the weight, so that the weight is only touched inside this unit's forward."""

    def __init__(
        self, spec: ModelSpec, vocabulary: Vocabulary, dtype: torch.dtype, trained: TrainedRows | None
    ) -> None:
        super().__init__(embedding_layout(vocabulary, spec.hidden, dtype))
        self.trained = trained
        self._padding_id = spec.padding_id
        if trained:
            self._trained_ids = torch.tensor(vocabulary.trained, dtype=torch.int64, device=trained.values.device)
            span = slice(vocabulary.trained[0], vocabulary.trained[-1] + 1)
            # A slice takes columns of the logits without a copy.
            self._trained_index: Any = span if span.stop - span.start == len(self._trained_ids) else self._trained_ids

    def write(self, stored: Tensor, buffer: Tensor) -> None:
        """Fill a buffer of this layout. Any rows beyond the stored ones train, and are written at each use."""
        self.layout.views(buffer)["weight"][: len(stored)].copy_(stored)

    def forward(self, use: Callable[[Tensor], T]) -> T:
        if self.trained and not self.layout.bytes:
            return use(self.trained.values)
        weight = self.layout.views(self.weights())["weight"]
        if self.trained:
            weight[self._trained_index] = self.trained.values
        return use(weight)

    def add_lookup_gradient(self, ids: Tensor, grad: Tensor) -> None:
        assert self.trained
        rows = torch.searchsorted(self._trained_ids, ids.long()).clamp(max=len(self._trained_ids) - 1)
        trains = self._trained_ids[rows] == ids
        if self._padding_id is not None:
            trains &= ids != self._padding_id
        self.trained.gradient.index_add_(0, rows, torch.where(trains[:, None], grad, 0).float())

    def add_matmul_gradient(self, d_logits: Tensor, inputs: Tensor) -> None:
        if self.trained:
            self.trained.gradient.add_(d_logits[:, self._trained_index].T @ inputs)


def embed_kept_bytes(spec: ModelSpec, context: LayerContext, tokens: int) -> int:
    """Autograd keeps the rows that were looked up. That costs nothing if they are the first layer's input."""
    is_adapted = spec.embedding in context.adapted
    if spec.embedding_scale == 1 and context.stream_dtype == context.dtype and not is_adapted:
        return 0
    rows_of_a = 4 * tokens * context.lora.rank_of(spec.embedding) if is_adapted else 0
    return tokens * spec.hidden * context.dtype.itemsize + rows_of_a


def embed(ids: Tensor, weight: EmbeddingWeight, spec: ModelSpec, adapters: Adapters, dtype: torch.dtype) -> Tensor:
    """Returns the residual stream, in `dtype`."""
    rows = weight(lambda values: values[ids])
    # Layers take part in backward only if their input does, and sharding engines hang their hooks on it.
    rows.requires_grad_(torch.is_grad_enabled())
    if weight.trained and rows.requires_grad:
        rows.register_hook(lambda grad: weight.add_lookup_gradient(ids, grad))
    hidden = rows.to(dtype)
    if spec.embedding in adapters:
        a = adapters.parameters[a_name(spec.embedding, embedding=True)]
        b = adapters.parameters[b_name(spec.embedding, embedding=True)]
        update = torch.nn.functional.embedding(ids, a.T, spec.padding_id) @ b.T * adapters.lora.scale_of(spec.embedding)
        hidden = (hidden + update).to(dtype)
    if spec.embedding_scale == 1:
        return hidden
    # The scale is rounded, as it was when the model was trained.
    return hidden * torch.tensor(spec.embedding_scale, dtype=dtype, device="cpu").item()
