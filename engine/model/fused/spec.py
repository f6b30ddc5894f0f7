"""The spec of a model whose family composes it from our parts."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from transformers import MODEL_MAPPING

from engine.families.family import Architecture, NotFusable
from engine.families.registry import FAMILIES
from engine.hardware.profile import GpuProfile
from engine.layers.branches.branch import BranchSpec
from engine.layers.context import LayerContext
from engine.layers.cost import BatchShape
from engine.layers.layer import Layer
from engine.layers.rotary import angle_bytes, longest_with_fixed_angles
from engine.model.spec import DecoderSpec
from engine.weights.multimodal import is_multimodal
from engine.weights.skeleton import build_skeleton, module_name


@dataclass(frozen=True, kw_only=True)
class FusedSpec(DecoderSpec):
    architecture: Architecture
    trunk: str  # the module that holds the embedding, the layers and the final norm

    def stream_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """With norms on both sides of a part, nothing bounds the stream. In real models it outgrows fp16."""
        is_unbounded = any(branch.norm_before and branch.norm_after for branch in self._branches())
        overflows = is_unbounded or any(branch.part.overflows_fp16 for branch in self._branches())
        return torch.float32 if overflows and dtype == torch.float16 else dtype

    def shared_before(self, layer: int) -> dict[str, int]:
        return self._shared_at_boundaries[layer]

    @property
    def context_sizes(self) -> list[int]:
        heads = math.gcd(*(branch.part.heads_to_split for branch in self._branches()))
        return [size for size in range(1, heads + 1) if heads % size == 0]

    def fits_cuda_graph(self, context: LayerContext) -> bool:
        return all(branch.part.fits_cuda_graph(context) for branch in self._branches())

    def decodes_in_cuda_graph(self, context: LayerContext) -> bool:
        return all(branch.part.decodes_in_cuda_graph(context) for branch in self._branches())

    @property
    def sampling_kernel_names(self) -> frozenset[str]:
        return super().sampling_kernel_names.union(*(branch.part.sampling_kernel_names for branch in self._branches()))

    @property
    def kernel_names(self) -> frozenset[str]:
        return frozenset({"lora", "loss", "norm", "repeats"}).union(
            *(branch.part.kernel_names for branch in self._branches())
        )

    def attention_name(self, gpu: GpuProfile) -> str:
        return gpu.attention

    def layer_key(self, layer: int) -> str:
        return repr(self.architecture.layers[layer])

    def build_layer(self, layer: int, context: LayerContext, needs_dx: bool = True) -> Layer:
        return Layer(self.architecture.layers[layer], self, layer, context, needs_dx, layer >= self._last_to_mix)

    def angle_bytes(self, shape: BatchShape) -> int:
        return sum(angle_bytes(head_dim, shape.group_tokens, shape.longest_row) for head_dim in self.ropes.values())

    @cached_property
    def ropes(self) -> dict[str, int]:
        return {rope: head_dim for layer in self.architecture.layers for rope, head_dim in layer.ropes.items()}

    @cached_property
    def _shared_at_boundaries(self) -> list[dict[str, int]]:
        """Before each layer, and after the last."""
        boundaries: list[dict[str, int]] = [{}]
        for layer in reversed(self.architecture.layers):
            written = layer.writes
            earlier = {name: width for name, width in boundaries[0].items() if name not in written}
            boundaries.insert(0, layer.reads | earlier)
        return boundaries

    @cached_property
    def _last_to_mix(self) -> int:
        """The last layer whose input for one token reaches others. Any after it only read earlier keys and values."""
        layers = enumerate(self.architecture.layers)
        return max(number for number, layer in layers if any(each.part.mixes_its_input for each in layer.branches))

    def _branches(self) -> Iterator[BranchSpec]:
        return (branch for layer in self.architecture.layers for branch in layer.branches)


def fused_spec(config: Any) -> FusedSpec:
    """Raises NotFusable if no family composes this model."""
    text = config.get_text_config()
    # A config may also hold a text config for a model that is no wrapper, such as a draft model.
    if text.model_type not in FAMILIES or (text is not config and not is_multimodal(config)):
        raise NotFusable(f"its type is {config.model_type}")
    family = FAMILIES[text.model_type]
    architecture = family.architecture(text)
    known_wrapper = family.wrapper if family.wrapper and family.wrapper.model_type == config.model_type else None
    placeholders = [getattr(config, field) for field in known_wrapper.placeholder_fields] if known_wrapper else []
    trunk = "model"
    head = "lm_head"
    tied = getattr(config, "tie_word_embeddings", False)
    if text is not config:
        wrapper = build_skeleton(config)
        if not known_wrapper:
            _check_wrapper(wrapper, text, architecture)
        trunk = module_name(wrapper, wrapper.get_decoder())
        head = module_name(wrapper, wrapper.get_output_embeddings())
        tied = f"{head}.weight" in wrapper.all_tied_weights_keys
    layers = architecture.layers
    return FusedSpec(
        architecture=architecture,
        trunk=trunk,
        linears=tuple(layer.linears for layer in layers),
        stacks=tuple(layer.stacks for layer in layers),
        norms=tuple(layer.norms for layer in layers),
        tensors=tuple(layer.tensors for layer in layers),
        table=architecture.ends.table,
        hidden=text.hidden_size,
        vocab=text.vocab_size,
        tied=tied,
        embedding=f"{trunk}.embed_tokens",
        stack=f"{trunk}.layers",
        head=head,
        embedding_scale=architecture.ends.embedding_scale,
        padding_id=text.pad_token_id,
        ids_read_as_padding=tuple(id_ for id_ in placeholders if id_ is not None),
        active_experts=max(branch.part.active_experts for layer in layers for branch in layer.branches),
        # Beyond that, a prefix's angles differ from row to row.
        longest_sharing_row=longest_with_fixed_angles(text) or math.inf,
        lists_every_module=text is config,
        attention_width=sum(branch.part.attention_width for layer in layers for branch in layer.branches) / len(layers),
    )


def _check_wrapper(wrapper: Any, text: Any, architecture: Architecture) -> None:
    """A multimodal wrapper computes the logits itself, and need not do to them what its text model would."""
    if type(wrapper.get_decoder()) is not MODEL_MAPPING[type(text)]:
        raise NotFusable(f"its text model is a {type(wrapper.get_decoder()).__name__}")
    if architecture.ends.logit_cap or architecture.ends.logit_scale != 1:
        raise NotFusable("it is multimodal, and its text model's config scales or caps the logits")
