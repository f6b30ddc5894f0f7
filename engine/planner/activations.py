"""The bytes that a micro-batch needs in a layer and in the head. The terms follow the allocations in engine/model/."""

from abc import ABC, abstractmethod

from engine.data.packing import MOST_PADDING
from engine.families.family import BlockSpec
from engine.hardware.profile import GpuProfile
from engine.kernels import wanted_in_triton
from engine.kernels.attention import padded_tokens
from engine.kernels.capped_attention import run_shape
from engine.kernels.quant import FALLBACK_VALUES
from engine.layers.head import logit_chunk_rows
from engine.layers.layer import MLP_CHUNK_TOKENS
from engine.model.generic.spec import GenericSpec
from engine.planner.job import Job
from engine.weights.unit import round_up

_MIB = 1 << 20


class Activations(ABC):
    """For the worst micro-batch of a token budget."""

    def __init__(self, job: Job, gpu: GpuProfile, tokens: int) -> None:
        self.job, self.gpu, self.tokens, self.item = job, gpu, tokens, job.dtype.itemsize
        self.in_triton = wanted_in_triton(job.settings.kernels, gpu)
        self.stream_item = job.spec.stream_dtype(job.dtype).itemsize
        self.hidden = tokens * job.spec.hidden * self.stream_item

    @abstractmethod
    def kept_by_layer(self) -> int:
        """Beside its input."""

    @abstractmethod
    def backward(self) -> int:
        """Beside what the layer has kept."""

    @abstractmethod
    def recomputed_backward(self) -> int: ...

    def small(self, layers: int) -> int:
        """Every layer has a thin product of its own, and the micro-batch has its ids and RoPE's angles."""
        thin = layers * self.item * round_up(self.job.definition.lora.r, 16)
        return self.tokens * (thin + 48) + (self.tokens + self.job.workload.longest[0]) * 4 * self.job.spec.head_dim

    def decoding(self) -> int:
        by_twin = self.job.definition.quantize in ("nf4", "int8") and "quant" not in self.in_triton
        return by_twin * 14 * min(self.job.spec.largest_matrix, FALLBACK_VALUES)

    def head(self) -> int:
        """The labelled tokens' states before and after the norm, and a chunk of logits or the result."""
        spec, item = self.job.spec, self.item
        rows = min(logit_chunk_rows(spec.vocab, item), self.tokens)
        trained = len(self.job.definition.vocabulary.trained)
        logits = item * (rows * spec.vocab + max(rows, trained) * spec.hidden)
        logits += 0 if "loss" in self.in_triton else min(12 * rows * spec.vocab, 192 * _MIB)
        norm = self.hidden if "norm" in self.in_triton else 20 * self.tokens * spec.hidden
        return 2 * self.hidden + max(logits, norm)


class BlockActivations(Activations):
    def __init__(self, job: Job, gpu: GpuProfile, budget: int) -> None:
        super().__init__(job, gpu, sum(job.workload.worst(budget)))
        assert isinstance(job.spec, BlockSpec)
        self.spec = spec = job.spec
        item = self.item
        self.q, self.kv = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        self.sandwich = spec.family.sandwich * spec.hidden
        columns = spec.hidden + 2 * self.q + 2 * self.kv + self.sandwich + spec.family.head_norms * (self.q + self.kv)
        self.attention = self.tokens * (item * (columns + job.thin_columns) + 4 * spec.heads)
        if gpu.attention == "plain" and any(window and window < job.workload.longest[0] for window in spec.windows):
            self.attention += self.tokens * job.workload.longest[0] * item  # the window's mask
        self.mlp_a_token = item * (spec.hidden + 2 * spec.intermediate + self.sandwich + job.thin_columns)
        self.mlp = self.hidden + self.tokens * self.mlp_a_token
        # The incoming gradient, its copy with spare columns, and the residual's.
        self.gradients = 3 * self.hidden + self.tokens * item * job.thin_columns

    def kept_by_layer(self) -> int:
        return self.attention + self.mlp

    def backward(self) -> int:
        return self.gradients + max(self._mlp_work(self.tokens), self._attention_work() - self.mlp)

    def recomputed_backward(self) -> int:
        chunk = min(self.tokens, MLP_CHUNK_TOKENS)
        in_mlp = self.hidden + chunk * self.mlp_a_token + self._mlp_work(chunk)
        return self.gradients + self.attention + max(in_mlp, self._attention_work())

    def _mlp_work(self, tokens: int) -> int:
        """The down projection's input gradient, and beside it the largest of the kernels' temporaries."""
        wide, lora = self.spec.intermediate, self.job.definition.lora
        temporaries = [
            0 if "glu" in self.in_triton else 4 * wide * self.item,
            0 if "norm" in self.in_triton else 20 * self.spec.hidden,
            # Triton's partial sums, or the twin's dropout mask.
            self.item * lora.r * wide // 32
            if "lora" in self.in_triton
            else (5 + self.item) * wide * (lora.dropout > 0),
            # The widest gradient in FP8, which the twin makes by way of fp32.
            (self.job.definition.quantize == "fp8") * wide * (2 if "fp8" in self.in_triton else 18),
        ]
        return tokens * ((wide + self.sandwich) * self.item + max(temporaries))

    def _attention_work(self) -> int:
        """The output's gradient, those of q, k and v before grouped heads are summed, and an fp32 workspace."""
        spec, gpu, tokens, workload, q, kv = self.spec, self.gpu, self.tokens, self.job.workload, self.q, self.kv
        repeats = 2 * q if kv < q else 0
        rows = workload.group * min(workload.batch_size, tokens // max(workload.shortest, 32) + 1)
        workspace = 4 * q * (tokens + 128 * rows)
        if spec.score_cap:
            # Two runs' scores and their gradients overlap, and the twin adds fp32 copies.
            queries, keys = (min(size, tokens) for size in run_shape(spec.heads, workload.longest[0]))
            a_score = 4 * self.item + (0 if "softcap" in self.in_triton else 12)
            repeats, workspace = 0, 8 * kv * tokens + spec.heads * queries * keys * a_score
        elif gpu.attention == "efficient" or self.item == 4:
            padded = min(padded_tokens(tokens), rows * (workload.longest[0] + 128))
            # Without a kernel for it, as on a V100, the softmax's correction takes three fp32 copies of the output.
            copies = 3 if gpu.capability == (7, 0) else 1
            workspace = 4 * q * max(padded, copies * tokens) + tokens * self.item * repeats
        twins = 0 if {"rope", "norm"} <= self.in_triton else 20 * tokens * max(spec.hidden, q + kv)
        return tokens * self.item * (2 * q + 2 * kv + repeats) + max(workspace, twins)


class GenericActivations(Activations):
    """What transformers' layers allocate is not known, so it is put high, from the widths of their matrices."""

    def __init__(self, job: Job, gpu: GpuProfile, budget: int) -> None:
        spec, workload = job.spec, job.workload
        assert isinstance(spec, GenericSpec)
        padding = MOST_PADDING if workload.shortest < workload.longest[0] else 0
        super().__init__(job, gpu, max(min(sum(workload.worst(budget)) + padding, budget), workload.longest[0]))
        columns = max(
            sum(
                (j.inputs + j.rows / j.experts) * spec.active_experts if j.experts else j.inputs + j.rows
                for j in products.values()
            )
            for products in spec.linears
        )
        self.layer = int(self.tokens * (2 * self.item * columns + 8 * spec.hidden))
        # On old GPUs and in fp32, torch's attention for grouped heads holds all its scores too.
        whole = spec.whole_scores or (spec.grouped_heads and gpu.capability and (not gpu.bf16 or self.item == 4))
        self.scores = self.tokens * workload.longest[0] // workload.group * (spec.heads * 8 if whole else self.item)

    def kept_by_layer(self) -> int:
        return self.layer + self.scores

    def backward(self) -> int:
        return self.layer // 2 + 2 * self.scores

    def recomputed_backward(self) -> int:
        return self.kept_by_layer() + self.backward()
