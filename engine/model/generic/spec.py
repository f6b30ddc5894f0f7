"""The spec of a model outside the fused families, read off its skeleton."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from engine.errors import InputError
from engine.families import quirks
from engine.hardware.profile import GpuProfile
from engine.layers.context import LayerContext
from engine.layers.cost import BatchShape
from engine.layers.rotary import angle_bytes, longest_with_fixed_angles
from engine.model.generic.layer import AttentionFacts, GenericLayer
from engine.model.spec import DecoderSpec
from engine.weights.skeleton import build_skeleton, module_name
from engine.weights.spec import LinearSpec


@dataclass(frozen=True, kw_only=True)
class GenericSpec(DecoderSpec):
    attention: AttentionFacts

    @property
    def kernel_names(self) -> frozenset[str]:
        return frozenset({"lora", "loss"})

    def attention_name(self, gpu: GpuProfile) -> str:
        return "transformers'"

    def layer_key(self, layer: int) -> str:
        return repr(self.linears[layer])

    def build_layer(self, layer: int, context: LayerContext, needs_dx: bool = True) -> GenericLayer:
        return GenericLayer(self, self.attention, layer, context)

    def angle_bytes(self, shape: BatchShape) -> int:
        return angle_bytes(self.attention.head_dim, shape.tokens, shape.longest_row)


def generic_spec(config: Any, name: str, reason: str) -> GenericSpec:
    model = build_skeleton(config)
    text = model.config.get_text_config()
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    stack = find_stack(model)
    if not isinstance(embedding, nn.Embedding) or not isinstance(head, nn.Linear) or stack is None:
        raise unsupported(name, "it is not one embedding, one stack of layers and one linear head")
    if not quirks.is_plain_head(head):
        raise unsupported(name, f"its LM head is a {type(head).__name__}, and not a plain linear module")
    if embedding.weight.shape != head.weight.shape:
        raise unsupported(name, "its embedding and its head differ in shape")

    vocab, hidden = embedding.weight.shape
    linears = tuple(map(_linears_in, stack))
    _check_nothing_shared(model, embedding, head, stack, name)
    in_layers = sum(linear.inputs * linear.rows for layer in linears for linear in layer.values())
    in_all = sum(parameter.numel() for _, parameter in model.named_parameters(remove_duplicate=False))
    tied_names = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
    attention = _attention_facts(text, hidden)
    has_rope = bool(getattr(text, "rope_parameters", None))
    # Beyond this length, a row changes the RoPE angles of the rows beside it. Two such rows never share a micro-batch.
    longest_fixed = longest_with_fixed_angles(text) if has_rope else None
    return GenericSpec(
        why_generic=reason,
        linears=linears,
        stacks=({},) * len(linears),
        norms=((),) * len(linears),
        tensors=((),) * len(linears),
        hidden=hidden,
        vocab=vocab,
        tied=f"{module_name(model, head)}.weight" in tied_names,
        embedding=module_name(model, embedding),
        stack=module_name(model, stack),
        head=module_name(model, head),
        embedding_scale=_embedding_scale(embedding, name),
        padding_id=embedding.padding_idx,
        positions=None if has_rope else _positions(model, text, embedding),
        active_experts=_first_count(text, "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k") or 2,
        head_bias=head.bias is not None,
        attention=attention,
        attention_width=attention.heads * attention.head_dim,
        pads_rows=True,
        most_tokens_together=2 * longest_fixed if longest_fixed else None,
        unsharded_values=max(in_all - in_layers - 2 * vocab * hidden, 0),
    )


def unsupported(name: str, why: str) -> InputError:
    return InputError(f"model {name} is not supported: {why}. Use another model, or your own trainer with engine.fuse.")


def find_stack(model: Any) -> nn.ModuleList | None:
    """The list of decoder layers."""
    decoder = model.get_decoder()
    within = decoder if any(isinstance(module, nn.ModuleList) for module in decoder.modules()) else model
    stacks = [each for each in within.modules() if isinstance(each, nn.ModuleList) and any(map(_linears_in, each))]
    return max(stacks, key=lambda stack: sum(parameter.numel() for parameter in stack.parameters()), default=None)


def _check_nothing_shared(model: Any, embedding: nn.Module, head: nn.Module, stack: nn.Module, name: str) -> None:
    """The checkpoint holds a tied matrix once, and each of our units needs one of its own."""
    embedding_weight = f"{module_name(model, embedding)}.weight"
    head_weight = f"{module_name(model, head)}.weight"
    for copy, original in model.all_tied_weights_keys.items():
        if copy == embedding_weight and original != head_weight:
            raise unsupported(name, f"its embedding shares its matrix with {original}, and not only with the head")
        if copy.startswith(f"{module_name(model, stack)}.") and model.get_parameter(copy).ndim > 1:
            raise unsupported(name, f"its layers share matrices, such as {original}")


def _positions(model: Any, config: Any, embedding: nn.Module) -> int | None:
    """The longest row of a model without RoPE."""
    count = _first_count(config, "max_position_embeddings", "max_seq_len", "max_target_positions")
    for table in model.modules():
        is_of_positions = isinstance(table, nn.Embedding) and table is not embedding and table.num_embeddings == count
        if is_of_positions and table.padding_idx is not None:
            # Such a table starts counting after its padding row.
            return table.num_embeddings - table.padding_idx - 1
    return count


def _attention_facts(config: Any, hidden: int) -> AttentionFacts:
    heads = _first_count(config, "num_attention_heads") or 1
    return AttentionFacts(
        heads=heads,
        head_dim=_first_count(config, "head_dim") or hidden // heads,
        has_grouped_heads=_first_count(config, "num_key_value_heads") not in (None, heads),
        is_eager=config._attn_implementation == "eager",
    )


def _linears_in(layer: Any) -> dict[str, LinearSpec]:
    linears = {}
    for name, module in layer.named_modules():
        owner, _, leaf = name.rpartition(".")
        if name and quirks.is_plain_linear(module):
            adaptable = quirks.takes_adapter(layer.get_submodule(owner), leaf)
            linears[name] = LinearSpec(module.in_features, {name: module.out_features}, adaptable=adaptable)
        elif isinstance(module, Conv1D):
            linears[name] = LinearSpec(module.weight.shape[0], {name: module.weight.shape[1]}, transposed=True)
        elif "expert" in name:
            for key, stacked in module.named_parameters(name, recurse=False):
                if stacked.ndim == 3:
                    count, rows, inputs = stacked.shape
                    linears[key] = LinearSpec(inputs, {key: count * rows}, experts=count, adaptable=False)
    return linears


def _embedding_scale(embedding: nn.Embedding, name: str) -> float:
    """Our own lookup takes the module's place, so all that the module may do beyond a lookup is to scale it."""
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


def _first_count(config: Any, *fields: str) -> int | None:
    # Where a field varies by layer, transformers raises an error unless a layer's own config is asked.
    layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
    values = (max(getattr(layer, field, None) or 0 for layer in layers) for field in fields)
    return next((value for value in values if isinstance(value, int) and value > 0), None)
