"""Gemma 4: as Gemma 3, with norms that multiply by their weight alone, a norm on v, and a factor after each layer.

Layers with full attention have larger heads, and may take v from k's projection. The small models also give each layer
an input of its own, and their last layers use the k and v of earlier ones. With `enable_moe_block`, every layer has
experts beside its MLP.
"""

from dataclasses import replace
from typing import Any

from engine.families import parts
from engine.families.family import Ends, Family, NormClass, NotFusable, Wrapper
from engine.layers.attention import AttentionSpec
from engine.layers.branches.branch import BranchSpec
from engine.layers.experts.beside_mlp import ExpertsBesideMlpSpec, NormsAround, RouterNorm
from engine.layers.experts.part import ExpertsSpec
from engine.layers.layer_spec import LayerSpec
from engine.layers.mlp import MlpSpec
from engine.layers.per_layer_input import InputProjectionSpec, PerLayerInputSpec
from engine.weights.spec import NormSpec, TableSpec, TensorSpec

PLACEHOLDER_FIELDS = ("image_token_id", "video_token_id", "audio_token_id")
_MAY_DIFFER_BY_LAYER = {"head_dim", "num_key_value_heads"}


def _ends(config: Any) -> Ends:
    return Ends(embedding_scale=config.hidden_size**0.5, table=_table(config), logit_cap=config.final_logit_softcapping)


def _table(config: Any) -> TableSpec | None:
    # The unified model has none, whatever its config.json says.
    width = config.hidden_size_per_layer_input if config.model_type == "gemma4_text" else 0
    return TableSpec("embed_tokens_per_layer", config.vocab_size_per_layer_input, width) if width else None


def _layer(config: Any, number: int) -> LayerSpec:
    if others := (config.per_layer_attributes or set()) - _MAY_DIFFER_BY_LAYER:
        raise NotFusable(f"config.json has a per_layer_config for {min(others)}")
    # With "vision", only an image's tokens see later ones.
    if config.use_bidirectional_attention == "all":
        raise NotFusable.because_of(config, "use_bidirectional_attention")
    mlp = _mlp(config, number)
    branches = [
        BranchSpec(
            _attention(config, number),
            norm_before=parts.norm(config, "input_layernorm"),
            norm_after=parts.norm(config, "post_attention_layernorm"),
        ),
        _feed_forward(config, mlp),
    ]
    projection = None
    if table := _table(config):
        branches.append(_per_layer_input(config, number, table, mlp.gelu))
        if number == 0:
            projection = InputProjectionSpec(
                hidden=config.hidden_size, width=table.width, layers=config.num_hidden_layers
            )
    branches[-1] = replace(branches[-1], stream_factor=TensorSpec("layer_scalar", (1,)))
    return LayerSpec(tuple(branches), projection, linear_listed_last="router")


def _attention(config: Any, number: int) -> AttentionSpec:
    own_config = config.per_layer_config[number]
    layer_type = config.layer_types[number]
    first_reader = _first_to_read_kv(config)
    is_reader = number >= first_reader
    is_last_writer = layer_type not in config.layer_types[number + 1 : first_reader]
    has_readers = layer_type in config.layer_types[first_reader:]
    if is_reader and layer_type not in config.layer_types[:first_reader]:
        raise NotFusable.because_of(config, "num_kv_shared_layers")
    return parts.attention(
        own_config,
        number,
        window=parts.window_by_layer_type(config, number),
        score_scale=1.0,
        qk_norms=parts.head_norms(own_config),
        normalizes_v=True,
        k_is_v=config.attention_k_eq_v and layer_type == "full_attention" and not is_reader,
        reads_kv=layer_type if is_reader else None,
        writes_kv=layer_type if is_last_writer and has_readers and not is_reader else None,
        **parts.attention_biases(config),
    )


def _first_to_read_kv(config: Any) -> int:
    """From this layer on, each takes the k and v of the last one before them that has its type."""
    return max(config.num_hidden_layers - config.num_kv_shared_layers, 0)


def _mlp(config: Any, number: int) -> MlpSpec:
    is_double_wide = config.use_double_wide_mlp and number >= _first_to_read_kv(config)
    intermediate = 2 * config.intermediate_size if is_double_wide else config.intermediate_size
    # The first layer's activation is reported to overflow fp16 in the published models.
    return parts.mlp(config, activation_field="hidden_activation", intermediate=intermediate, scales_in_fp16=True)


def _feed_forward(config: Any, mlp: MlpSpec) -> BranchSpec:
    before = parts.norm(config, "pre_feedforward_layernorm")
    after = parts.norm(config, "post_feedforward_layernorm")
    # The unified model has no experts, whatever its config.json says.
    if config.model_type != "gemma4_text" or not config.enable_moe_block:
        return BranchSpec(mlp, norm_before=before, norm_after=after)
    part = ExpertsBesideMlpSpec(
        mlp=mlp,
        mlp_norms=NormsAround(before, parts.norm(config, "post_feedforward_layernorm_1")),
        experts=_experts(config),
        experts_norms=NormsAround(
            parts.norm(config, "pre_feedforward_layernorm_2"), parts.norm(config, "post_feedforward_layernorm_2")
        ),
        router_norm=RouterNorm(
            TensorSpec("router.scale", (config.hidden_size,)), factor=config.hidden_size**-0.5, eps=config.rms_norm_eps
        ),
    )
    return BranchSpec(part, norm_after=after)


def _experts(config: Any) -> ExpertsSpec:
    for field in ("num_experts", "top_k_experts", "moe_intermediate_size"):
        if not getattr(config, field):
            raise NotFusable.because_of(config, field)
    router = parts.router(
        config,
        config.num_experts,
        active_field="top_k_experts",
        module="router.proj",
        is_bare=False,
        expert_scales=TensorSpec("router.per_expert_scale", (config.num_experts,)),
    )
    routed = parts.routed_experts(
        config,
        router,
        config.moe_intermediate_size,
        activation_field="hidden_activation",
        module="experts",
        overflows_fp16=True,  # a norm follows them, so nothing has kept their output small
    )
    return ExpertsSpec(router, routed)


def _per_layer_input(config: Any, number: int, table: TableSpec, gelu: bool) -> BranchSpec:
    """transformers divides the projection by sqrt(hidden) and the input by sqrt(2).

    A norm follows each, and norm(x / c) is norm(x) with c * c times the eps. That saves both passes.
    """
    eps = config.rms_norm_eps
    part = PerLayerInputSpec(
        layer=number,
        hidden=config.hidden_size,
        table=table,
        table_scale=table.width**0.5,
        norm=NormSpec("per_layer_projection_norm", table.width, eps * config.hidden_size, beside_layers=True),
        gelu=gelu,
    )
    return BranchSpec(part, norm_after=NormSpec("post_per_layer_input_norm", config.hidden_size, eps * 2))


FAMILY = Family(
    model_type="gemma4_text",
    layer=_layer,
    ends=_ends,
    config_fields=(
        "attention_bias",
        "attention_k_eq_v",
        "enable_moe_block",
        "final_logit_softcapping",
        "hidden_activation",
        "hidden_size_per_layer_input",
        "layer_types",
        "moe_intermediate_size",
        "num_experts",
        "num_kv_shared_layers",
        "per_layer_config",
        "sliding_window",
        "top_k_experts",
        "use_bidirectional_attention",
        "use_double_wide_mlp",
        "vocab_size_per_layer_input",
    ),
    norm_classes=(NormClass("Gemma4RMSNorm", keeps_input_dtype=True),),
    mlp_classes=("Gemma4TextMLP",),
    wrapper=Wrapper("gemma4", PLACEHOLDER_FIELDS),
)
