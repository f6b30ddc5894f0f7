"""One operation in each file: a class that runs it in Triton, and a PyTorch reference with the same methods.

The reference documents the methods, and is the fallback on GPUs where a kernel is slower or does not work.

Tensors are `[tokens, features]`, with any row stride and contiguous rows. Results go into tensors that the caller
gives, so that they can land inside a wider buffer. The token count is never a compile-time constant, so that a
micro-batch of a new length compiles nothing. The exception is FP8 on Hopper, which has two kernels to choose from.
"""

from dataclasses import dataclass

import torch

from engine.errors import InputError
from engine.hardware.profile import KERNEL_NAMES, GpuProfile
from engine.kernels.attention.cached import TorchCachedAttention, TritonCachedAttention
from engine.kernels.attention.gate import TorchAttentionGate, TritonAttentionGate
from engine.kernels.attention.repeats import TorchRepeats, TritonRepeats
from engine.kernels.attention.sinks import TorchAttentionSinks, TritonAttentionSinks
from engine.kernels.attention.wide import TorchWideAttention, TritonWideAttention
from engine.kernels.attention.window import TorchWindowAttention, TritonWindowAttention
from engine.kernels.deltanet.convolution import TorchConvolution, TritonConvolution
from engine.kernels.deltanet.delta_rule import TorchDeltaRule, TritonDeltaRule
from engine.kernels.deltanet.gated_norm import TorchGatedNorm, TritonGatedNorm
from engine.kernels.deltanet.recurrent import TorchRecurrentDeltaRule, TritonRecurrentDeltaRule
from engine.kernels.experts.activation import TorchExpertActivation, TritonExpertActivation
from engine.kernels.experts.combine import TorchCombine, TritonCombine
from engine.kernels.experts.matmul import TorchGroupedMatmul, TritonGroupedMatmul
from engine.kernels.experts.outer_products import TorchOuterProducts, TritonOuterProducts
from engine.kernels.experts.routing import TorchRouting, TritonRouting
from engine.kernels.fp8.matmul import TorchFp8, TritonFp8
from engine.kernels.glu import TorchGlu, TritonGlu
from engine.kernels.glu_lora import TorchGluLora, TritonGluLora
from engine.kernels.launch import IS_INTERPRETED
from engine.kernels.lora.matmuls import TorchLora, TritonLora
from engine.kernels.lora.staging import TorchStaging, TritonStaging
from engine.kernels.loss import TorchLoss, TritonLoss
from engine.kernels.norm import TorchNorm, TritonNorm
from engine.kernels.quant import TorchQuant, TritonQuant
from engine.kernels.rope import TorchRope, TritonRope
from engine.kernels.sampling import TorchSampling, TritonSampling
from engine.kernels.softcap import TorchSoftcap, TritonSoftcap


@dataclass(frozen=True)
class Kernels:
    """The implementation that was chosen for each operation."""

    lora: TritonLora | TorchLora
    rope: TritonRope | TorchRope
    loss: TritonLoss | TorchLoss
    norm: TritonNorm | TorchNorm
    glu: TritonGlu | TorchGlu
    glu_lora: TritonGluLora | TorchGluLora
    fp8: TorchFp8
    quant: TritonQuant | TorchQuant
    attention_gate: TritonAttentionGate | TorchAttentionGate
    attention_sinks: TritonAttentionSinks | TorchAttentionSinks
    wide_attention: TritonWideAttention | TorchWideAttention
    window_attention: TritonWindowAttention | TorchWindowAttention
    repeats: TritonRepeats | TorchRepeats
    softcap: TritonSoftcap | TorchSoftcap
    staging: TritonStaging | TorchStaging
    convolution: TritonConvolution | TorchConvolution
    delta_rule: TritonDeltaRule | TorchDeltaRule
    gated_norm: TritonGatedNorm | TorchGatedNorm
    routing: TritonRouting | TorchRouting
    grouped_matmul: TritonGroupedMatmul | TorchGroupedMatmul
    outer_products: TritonOuterProducts | TorchOuterProducts
    expert_activation: TritonExpertActivation | TorchExpertActivation
    combine: TritonCombine | TorchCombine
    cached_attention: TritonCachedAttention | TorchCachedAttention
    recurrent_delta_rule: TritonRecurrentDeltaRule | TorchRecurrentDeltaRule
    sampling: TritonSampling | TorchSampling
    in_triton: frozenset[str]  # the names of the fields above that run in Triton


def wanted_in_triton(setting: str, gpu: GpuProfile, dtype: torch.dtype) -> frozenset[str]:
    """The operations that the config's `kernels` setting runs in Triton on this GPU."""
    possible = KERNEL_NAMES if gpu.fp8 else KERNEL_NAMES - {"fp8"}
    names = {"auto": gpu.triton_kernels, "triton": possible, "torch": frozenset[str]()}[setting]
    # Under fp16 too the delta rule runs in fp32, whose tiles would not fit a GPU's registers.
    return names - {"delta_rule"} if gpu.capability and dtype != torch.bfloat16 else names


def select_kernels(setting: str, gpu: GpuProfile, dtype: torch.dtype) -> Kernels:
    names = wanted_in_triton(setting, gpu, dtype)
    if names and gpu.capability is None and not IS_INTERPRETED:
        raise InputError(
            "kernels: triton needs a GPU, and none is visible. "
            "Use kernels: torch, or set TRITON_INTERPRET=1 to run them slowly on the CPU."
        )
    if names and IS_INTERPRETED and dtype == torch.bfloat16:
        raise InputError("kernels: Triton's interpreter computes bf16 wrongly. Use dtype: fp32, or kernels: torch.")
    return Kernels(
        lora=TritonLora(gpu.shared_memory) if "lora" in names else TorchLora(),
        rope=TritonRope() if "rope" in names else TorchRope(),
        loss=TritonLoss() if "loss" in names else TorchLoss(),
        norm=TritonNorm() if "norm" in names else TorchNorm(),
        glu=TritonGlu() if "glu" in names else TorchGlu(),
        glu_lora=TritonGluLora(gpu.shared_memory) if "glu_lora" in names else TorchGluLora(),
        fp8=TritonFp8(gpu.capability) if "fp8" in names else TorchFp8(),
        quant=TritonQuant() if "quant" in names else TorchQuant(),
        attention_gate=TritonAttentionGate() if "attention_gate" in names else TorchAttentionGate(),
        attention_sinks=TritonAttentionSinks() if "attention_sinks" in names else TorchAttentionSinks(),
        wide_attention=(
            TritonWideAttention(gpu.shared_memory) if "wide_attention" in names else TorchWideAttention(gpu.attention)
        ),
        window_attention=(
            TritonWindowAttention() if "window_attention" in names else TorchWindowAttention(gpu.attention)
        ),
        repeats=TritonRepeats() if "repeats" in names else TorchRepeats(),
        softcap=TritonSoftcap() if "softcap" in names else TorchSoftcap(),
        staging=TritonStaging() if "staging" in names else TorchStaging(),
        convolution=TritonConvolution() if "convolution" in names else TorchConvolution(),
        delta_rule=TritonDeltaRule(gpu.shared_memory) if "delta_rule" in names else TorchDeltaRule(),
        gated_norm=TritonGatedNorm() if "gated_norm" in names else TorchGatedNorm(),
        routing=TritonRouting() if "routing" in names else TorchRouting(),
        grouped_matmul=TritonGroupedMatmul(gpu.shared_memory) if "grouped_matmul" in names else TorchGroupedMatmul(),
        outer_products=TritonOuterProducts() if "outer_products" in names else TorchOuterProducts(),
        expert_activation=TritonExpertActivation() if "expert_activation" in names else TorchExpertActivation(),
        combine=TritonCombine() if "combine" in names else TorchCombine(),
        cached_attention=(
            TritonCachedAttention(gpu.capability, gpu.shared_memory)
            if "cached_attention" in names
            else TorchCachedAttention()
        ),
        recurrent_delta_rule=(
            TritonRecurrentDeltaRule() if "recurrent_delta_rule" in names else TorchRecurrentDeltaRule()
        ),
        sampling=TritonSampling() if "sampling" in names else TorchSampling(),
        in_triton=names,
    )
