"""The two `[vocabulary, hidden]` tables: the embedding and the head's matrix. Some or all of their rows may train."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from engine.adapters.buffer import Adapters
from engine.adapters.lora import a_name, b_name
from engine.adapters.vocabulary import Vocabulary
from engine.weights.spec import ModelSpec
from engine.weights.unit import BufferLayout, FrozenUnit

T = TypeVar("T")


class TrainedRows(NamedTuple):
    values: Tensor  # in the compute type; refreshed from the fp32 copy after each step
    gradient: Tensor  # fp32


class Table(FrozenUnit):
    """Users pass a function to call, so that the weight is only touched inside this unit's forward."""

    def __init__(
        self,
        read_stored: Callable[[], Tensor],
        spec: ModelSpec,
        vocabulary: Vocabulary,
        dtype: torch.dtype,
        trained: TrainedRows | None,
    ) -> None:
        super().__init__()
        self.read_stored = read_stored
        self.trained = trained
        self.padding_id = spec.padding_id
        self.layout = BufferLayout(
            {} if vocabulary.all_trained else {"weight": ((vocabulary.size, spec.hidden), dtype)}
        )
        # A slice takes columns of the logits without a copy.
        self.rows: Any = slice(None)
        if trained:
            self.ids = torch.tensor(vocabulary.trained, dtype=torch.int64, device=trained.values.device)
            first, last = vocabulary.trained[0], vocabulary.trained[-1]
            self.rows = slice(first, last + 1) if last + 1 - first == len(self.ids) else self.ids

    def read(self, buffer: Tensor) -> None:
        stored = self.read_stored()
        self.layout.views(buffer)["weight"][: len(stored)].copy_(stored)

    def forward(self, use: Callable[[Tensor], T]) -> T:
        if self.trained and not self.layout.bytes:
            return use(self.trained.values)
        weight = self.layout.views(self.weights())["weight"]
        if self.trained:
            weight[self.rows] = self.trained.values
        return use(weight)

    def add_lookup_gradient(self, ids: Tensor, grad: Tensor) -> None:
        assert self.trained
        rows = torch.searchsorted(self.ids, ids.long()).clamp(max=len(self.ids) - 1)
        trains = self.ids[rows] == ids
        if self.padding_id is not None:
            trains &= ids != self.padding_id
        self.trained.gradient.index_add_(0, rows, torch.where(trains[:, None], grad, 0).float())

    def add_product_gradient(self, d_logits: Tensor, inputs: Tensor) -> None:
        if self.trained:
            self.trained.gradient.add_(d_logits[:, self.rows].T @ inputs)


def embed(spec: ModelSpec, table: Table, adapters: Adapters, ids: Tensor) -> Tensor:
    found = table(lambda weight: weight[ids])
    # Blocks take part in backward only if their input does, and sharding engines hang their hooks on it.
    found.requires_grad_(torch.is_grad_enabled())
    if table.trained and found.requires_grad:
        found.register_hook(lambda grad: table.add_lookup_gradient(ids, grad))
    dtype = spec.stream_dtype(found.dtype)
    hidden = found.to(dtype)
    if spec.embedding in adapters:
        a, b = (adapters.parameters[name(spec.embedding, embedding=True)] for name in (a_name, b_name))
        hidden = (hidden + torch.nn.functional.embedding(ids, a.T, spec.padding_id) @ b.T * adapters.lora.scale).to(
            dtype
        )
    if spec.embedding_scale == 1:
        return hidden
    # Rounded, as it was when the model was trained.
    return hidden * torch.tensor(spec.embedding_scale, dtype=dtype, device="cpu").item()
