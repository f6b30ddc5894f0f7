"""What one rank holds at its peak. The terms follow the allocations in engine/model/ and engine/parallel/."""

from dataclasses import dataclass
from typing import NamedTuple

from engine.hardware.profile import CardProfile
from engine.kernels import wanted_in_triton
from engine.kernels.attention import padded_tokens
from engine.model.block import MLP_CHUNK_TOKENS
from engine.model.frozen import round_up
from engine.model.head import logit_chunk_rows
from engine.model.offload import PAGE_BYTES
from engine.model.spec import EMBEDDING, HEAD
from engine.planner.job import Job

_MIB = 1 << 20
_STATE_BYTES = {"adamw": 8.0, "adamw_8bit": 2.04, "sgd": 0.0}  # for each trained value
# Fitted to benchmarks/memory.py.
_FIXED_SLACK = 96 * _MIB  # cuBLAS's workspaces and the allocator's pages
_SLACK_OF_LASTING, _SLACK_OF_PASSING = 0.01, 0.05  # gaps between tensors that stay, and that come and go
_HOST_PROCESS = 1664 * _MIB  # with torch, CUDA and NCCL, without shared libraries


@dataclass(frozen=True)
class Seat:
    """One rank's part in an arrangement."""

    card: CardProfile
    mode: str
    layers: int
    stage: int = 0
    stages: int = 1
    replicas: int = 1
    shards: int = 1
    wave: int = 1

    @property
    def ends(self) -> list[str]:
        return [EMBEDDING] * (self.stage == 0) + [HEAD] * (self.stage == self.stages - 1)

    @property
    def in_flight(self) -> int:
        """Micro-batches whose activations it holds at once."""
        return self.stages - self.stage


class Memory(NamedTuple):
    weights: int
    training: int  # adapters and trained rows, with their gradients and the optimizer's state
    activations: int  # with the logits' chunk
    buffers: int  # for decoding, gathering, sending and receiving
    slack: int
    host: int
    pinned: int  # part of `host`

    @property
    def peak(self) -> int:
        """On the card, without the context."""
        return self.weights + self.training + self.activations + self.buffers + self.slack


class MemoryModel:
    """For one seat and one token budget, by how many layers keep their activations and how many offload."""

    def __init__(self, job: Job, seat: Seat, budget: int) -> None:
        self.job, self.seat, self.spec, self.item = job, seat, job.spec, job.dtype.itemsize
        self.in_triton = wanted_in_triton(job.settings.kernels, seat.card)
        self.tokens = sum(job.workload.worst(budget))
        self.hidden = self.tokens * self.spec.hidden * self.item
        self.offload_slot = seat.in_flight * round_up(self.hidden, PAGE_BYTES)
        self.tables = 1 if self.spec.tied and seat.ends else len(seat.ends)
        vocabulary = job.blueprint.vocabulary
        self.table_bytes = 0 if vocabulary.all_trained else vocabulary.size * self.spec.hidden * self.item
        self.row_values = self.tables * len(vocabulary.trained) * self.spec.hidden
        on_tables = sum(end in job.blueprint.modules for end in seat.ends) * (self.spec.vocab + self.spec.hidden)
        self.adapter_values = job.adapter_values[seat.layers] + on_tables * job.blueprint.lora.r
        self.row_shards = seat.replicas if seat.mode not in ("ddp", "pipeline") else 1

    @property
    def most_offloaded(self) -> int:
        """A stage's own input is held by whatever made it, so its first layer has nothing to gain."""
        return min(self.job.offload_limit // self.offload_slot, self.seat.layers - 1)

    def estimate(self, kept: int, offloaded: int) -> Memory:
        seat = self.seat
        weights = (self.job.frozen_bytes[seat.layers] + self.tables * self.table_bytes) // seat.shards
        training, buffers = self._training(), self._buffers()
        # The passes, the update and the loading come one after another, and use the same memory.
        activations = max(self._activations(kept, offloaded), self._update(), self._loading() - training)
        slack = _SLACK_OF_LASTING * (weights + training + buffers) + _SLACK_OF_PASSING * activations
        # A large tensor may find no gap that it fits. fsdp makes and frees a whole layer among the activations.
        slack += self.hidden + (self.job.frozen_bytes[1] if self._unshards else 0)
        slack += _FIXED_SLACK if seat.card.capability else 0
        pinned = offloaded * self.offload_slot
        # A table is converted on the host, and trained rows start there in fp32.
        host = _HOST_PROCESS + max(self.table_bytes * bool(seat.ends) + 8 * self.row_values, pinned)
        return Memory(weights, training, activations, buffers, int(slack), host, pinned)

    def _training(self) -> int:
        state = _STATE_BYTES[self.job.optimizer]
        # Values and gradient are whole. DeepSpeed adds a copy of the values to the state that it splits.
        adapters = 8 + ((4 + state) / self.seat.replicas if self.seat.mode.startswith("zero") else state)
        rows = self.item + 4 + (4 + state) / self.row_shards
        return int(adapters * self.adapter_values + rows * self.row_values)

    def _buffers(self) -> int:
        seat, layer = self.seat, self.job.frozen_bytes[1]
        total = self.job.dense_layer_bytes if self.job.blueprint.nf4 else 0
        # Gathers land in memory of their own stream, which nothing else can use. DeepSpeed computes on them there.
        if seat.shards > 1:
            total += layer + max(layer, self.table_bytes) * (2 if seat.mode == "zero3" else 1)
        neighbours = (seat.stage > 0) + (seat.stage < seat.stages - 1)
        return total + neighbours * (seat.wave + seat.in_flight) * self.hidden

    def _update(self) -> int:
        """ZeRO's copies of the gradient; and trained rows, which are cast at each step and gathered to be saved."""
        zero = 16 * self.adapter_values if self.seat.mode.startswith("zero") else 0
        return zero + (4 if self.row_shards > 1 else self.item) * self.row_values

    def _loading(self) -> int:
        whole_unit = max(self.job.frozen_bytes[1], self.table_bytes) if self.seat.mode in ("fsdp", "zero3") else 0
        return whole_unit + 2 * self.item * self.spec.hidden * self.spec.intermediate

    @property
    def _unshards(self) -> bool:
        """Whether the unit in use is a copy of what was gathered."""
        return self.seat.mode == "fsdp" or (self.seat.mode == "zero3" and self.seat.shards == 1)

    def _activations(self, kept: int, offloaded: int) -> int:
        spec, seat, hidden, tokens, item = self.spec, self.seat, self.hidden, self.tokens, self.item
        q, kv, chunk = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim, min(tokens, MLP_CHUNK_TOKENS)
        attention = tokens * (item * (spec.hidden + 2 * q + 2 * kv + self.job.thin_columns) + 4 * spec.heads)
        mlp_a_token = item * (spec.hidden + 2 * spec.intermediate + self.job.thin_columns)
        mlp, inputs = hidden + tokens * mlp_a_token, seat.layers - kept - offloaded
        # Every layer has a thin product of its own, and the micro-batch has its ids and RoPE's angles.
        small = tokens * (seat.layers * item * round_up(self.job.blueprint.lora.r, 16) + 4 * spec.head_dim + 48)
        held = small + inputs * hidden + kept * (hidden + attention + mlp)

        # A layer's backward has the incoming gradient, its copy with spare columns, and the residual's.
        layer = 3 * hidden + tokens * item * self.job.thin_columns + self._weights_in_use()
        peaks = [held + hidden + self._head()] if HEAD in seat.ends else []
        if kept:
            peaks.append(held + layer + max(self._mlp_work(tokens), self._attention_work() - mlp))
        if kept < seat.layers:
            # An offloaded input is back for its own layer, and the next is on its way.
            waiting = small + max(inputs, 1 + min(offloaded, 2)) * hidden
            in_mlp = hidden + chunk * mlp_a_token + self._mlp_work(chunk)
            peaks.append(waiting + layer + attention + max(in_mlp, self._attention_work()))
        return (seat.in_flight - 1) * held + max(peaks)

    def _weights_in_use(self) -> int:
        twin_decodes = self.job.blueprint.nf4 and "quant" not in self.in_triton
        return self._unshards * self.job.frozen_bytes[1] + twin_decodes * 10 * self.spec.hidden * self.spec.intermediate

    def _mlp_work(self, tokens: int) -> int:
        """The down projection's input gradient, and beside it the largest of the kernels' temporaries."""
        wide, lora = self.spec.intermediate, self.job.blueprint.lora
        temporaries = [
            0 if "glu" in self.in_triton else 4 * wide * self.item,
            0 if "norm" in self.in_triton else 20 * self.spec.hidden,
            # Triton's partial sums, or the twin's dropout mask.
            4 * lora.r * wide // 64 if "lora" in self.in_triton else (5 + self.item) * wide * (lora.dropout > 0),
        ]
        return tokens * (wide * self.item + max(temporaries))

    def _attention_work(self) -> int:
        """The output's gradient, those of q, k and v before grouped heads are summed, and an fp32 workspace."""
        spec, card, tokens = self.spec, self.seat.card, self.tokens
        q, kv = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        repeats = 2 * q if kv < q else 0
        rows = min(self.job.workload.batch_size, tokens // max(self.job.workload.shortest, 32) + 1)
        workspace = 4 * q * (tokens + 128 * rows)
        if card.attention == "efficient" or self.item == 4:
            padded = min(padded_tokens(tokens), rows * (self.job.workload.longest[0] + 128))
            # Without a kernel for it, as on a V100, the softmax's correction takes three fp32 copies of the output.
            copies = 3 if card.capability == (7, 0) else 1
            workspace = 4 * q * max(padded, copies * tokens) + tokens * self.item * repeats
        twins = 0 if {"rope", "norm"} <= self.in_triton else 20 * tokens * max(spec.hidden, q + kv)
        return tokens * self.item * (2 * q + 2 * kv + repeats) + max(workspace, twins)

    def _head(self) -> int:
        """The labelled tokens' states before and after the norm, and a chunk of logits or the result."""
        spec, item = self.spec, self.item
        rows = min(logit_chunk_rows(spec.vocab, item), self.tokens)
        trained = len(self.job.blueprint.vocabulary.trained)
        logits = item * (rows * spec.vocab + max(rows, trained) * spec.hidden)
        logits += 0 if "loss" in self.in_triton else min(12 * rows * spec.vocab, 192 * _MIB)
        norm = self.hidden if "norm" in self.in_triton else 20 * self.tokens * spec.hidden
        return self._unshards * self.table_bytes + 2 * self.hidden + max(logits, norm)
