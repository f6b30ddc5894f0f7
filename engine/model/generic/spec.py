"""The spec of a model outside the fused families, read off its skeleton."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from engine.errors import InputError
from engine.layers.rotary import longest_with_fixed_angles
from engine.weights.skeleton import build_skeleton
from engine.weights.spec import LinearSpec, ModelSpec


@dataclass(frozen=True, kw_only=True)
class GenericSpec(ModelSpec):
    reason: str  # why it is not fused
    loose_values: int  # in the parameters that are neither tables nor matrices of a layer; every rank holds them whole
    grouped_heads: bool
    whole_scores: bool  # whether attention is quadratic in memory on any GPU
    fixed_angles: int | None  # beyond this length, RoPE depends on the longest row of a call


def generic_spec(config: Any, name: str, reason: str) -> GenericSpec:
    model = build_skeleton(config)
    text, names = model.config.get_text_config(), {module: name for name, module in model.named_modules()}
    embedding, head, stack = model.get_input_embeddings(), model.get_output_embeddings(), find_stack(model)
    if not isinstance(embedding, nn.Embedding) or not isinstance(head, nn.Linear) or stack is None:
        raise unsupported(name, "it is not one embedding, one stack of layers and one linear head")
    if embedding.weight.shape != head.weight.shape:
        raise unsupported(name, "its embedding and its head differ in shape")
    products, (vocab, hidden) = tuple(map(_products, stack)), embedding.weight.shape
    matrices = [joined for layer in products for joined in layer.values()]
    in_units = 2 * vocab * hidden + sum(joined.inputs * joined.rows for joined in matrices)
    heads, has_rope = _first(text, "num_attention_heads") or 1, bool(getattr(text, "rope_parameters", None))
    return GenericSpec(
        reason=reason,
        linears=products,
        pads_rows=True,
        hidden=hidden,
        intermediate=max(joined.rows // (joined.experts or 1) for joined in matrices),
        heads=heads,
        head_dim=_first(text, "head_dim") or hidden // heads,
        vocab=vocab,
        tied=f"{names[head]}.weight" in {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()},
        embedding=names[embedding],
        stack=names[stack],
        head=names[head],
        embedding_scale=_embedding_scale(embedding, name),
        padding_id=embedding.padding_idx,
        positions=None if has_rope else _first(text, "max_position_embeddings", "max_seq_len"),
        active_experts=_first(text, "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k") or 2,
        loose_values=max(sum(p.numel() for _, p in model.named_parameters(remove_duplicate=False)) - in_units, 0),
        head_bias=head.bias is not None,
        grouped_heads=_first(text, "num_key_value_heads") not in (None, heads),
        whole_scores=text._attn_implementation == "eager",
        fixed_angles=longest_with_fixed_angles(text) if has_rope else None,
    )


def unsupported(name: str, why: str) -> InputError:
    return InputError(f"model {name} is not supported: {why}. Use another model, or your own trainer with engine.fuse.")


def find_stack(model: Any) -> nn.ModuleList | None:
    decoder = model.get_decoder()
    within = decoder if any(isinstance(module, nn.ModuleList) for module in decoder.modules()) else model
    stacks = [each for each in within.modules() if isinstance(each, nn.ModuleList) and any(map(_products, each))]
    return max(stacks, key=lambda stack: sum(p.numel() for p in stack.parameters()), default=None)


def _products(layer: Any) -> dict[str, LinearSpec]:
    found = {}
    for name, module in layer.named_modules():
        owner, _, leaf = name.rpartition(".")
        # Other subclasses, such as routers, compute something else.
        if name and (type(module).forward is nn.Linear.forward or type(module).__name__ == "FalconLinear"):
            # Mamba's kernels read these two weights directly, and PEFT refuses an adapter on them.
            in_mamba = leaf in ("dt_proj", "out_proj") and "Mixer" in type(layer.get_submodule(owner)).__name__
            found[name] = LinearSpec(module.in_features, {name: module.out_features}, adaptable=not in_mamba)
        elif isinstance(module, Conv1D):
            found[name] = LinearSpec(module.weight.shape[0], {name: module.weight.shape[1]}, transposed=True)
        elif "expert" in name:
            for key, stacked in module.named_parameters(name, recurse=False):
                if stacked.ndim == 3:
                    count, rows, inputs = stacked.shape
                    found[key] = LinearSpec(inputs, {key: count * rows}, experts=count, adaptable=False)
    return found


def _embedding_scale(embedding: nn.Embedding, name: str) -> float:
    """Our table takes the module's place, so all that the module may do beyond a lookup is to scale it."""
    row = torch.linspace(1, 2, embedding.weight.shape[1], device="cpu")
    if len(list(embedding.parameters())) == 1:
        ids = torch.zeros(1, 1, dtype=torch.long, device="cpu")

        def ratios_for(values: torch.Tensor) -> torch.Tensor:
            weight = values.expand_as(embedding.weight)
            return torch.func.functional_call(embedding, {"weight": weight}, (ids,)).flatten() / values

        # Two rows of different size, as normalizing a single one would look like scaling it.
        ratios = torch.cat([ratios_for(row), ratios_for(2 * row)])
        if torch.allclose(ratios, ratios[0]):
            return ratios[0].item()
    raise unsupported(name, "its embedding does more than look a row up and scale it")


def _first(config: Any, *fields: str) -> int | None:
    # Where a field varies by layer, transformers raises an error unless a layer's own config is asked.
    layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
    values = (max(getattr(layer, field, None) or 0 for layer in layers) for field in fields)
    return next((value for value in values if isinstance(value, int) and value > 0), None)
