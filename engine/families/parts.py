"""Parts and layers from the config fields that most families share. A family passes whatever differs."""

from typing import Any

from engine.families.family import NotFusable
from engine.kernels.experts.activation import Activation
from engine.layers.attention import AttentionSpec, QkNorms
from engine.layers.branches.branch import BranchSpec
from engine.layers.experts.routed import RoutedExpertsSpec
from engine.layers.experts.router import RouterSpec
from engine.layers.layer_spec import LayerSpec
from engine.layers.mlp import MlpSpec
from engine.layers.part import PartSpec
from engine.layers.rotary import ONLY_ROPE
from engine.weights.spec import NormSpec

_ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "longrope", "llama3", "proportional")
_SILU = ("silu", "swish")
_TANH_GELU = ("gelu_pytorch_tanh", "gelu_new")

# Those that most mixtures of experts have.
ROUTER_FIELDS = ("num_experts_per_tok", "output_router_logits", "router_aux_loss_coef")


def head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def attention(config: Any, layer: int, allows_partial_rope: bool = False, **differences: Any) -> AttentionSpec:
    """`differences` are fields of AttentionSpec."""
    if config.num_attention_heads % config.num_key_value_heads:
        raise NotFusable.because_of(config, "num_key_value_heads")
    usual = {
        "hidden": config.hidden_size,
        "heads": config.num_attention_heads,
        "kv_heads": config.num_key_value_heads,
        "head_dim": head_dim(config),
        "score_scale": head_dim(config) ** -0.5,
        "rope": _rope(config, layer, allows_partial_rope),
    }
    return AttentionSpec(**usual | differences)


def attention_biases(config: Any) -> dict[str, Any]:
    """For the families in which `attention_bias` gives all four projections one."""
    return {"qkv_bias": config.attention_bias, "output_bias": config.attention_bias}


def window_by_layer_type(config: Any, layer: int) -> int | None:
    if config.layer_types[layer] not in ("full_attention", "sliding_attention"):
        raise NotFusable.because_of(config, "layer_types")
    return config.sliding_window if config.layer_types[layer] == "sliding_attention" else None


def head_norms(config: Any, adds_one: bool = False) -> QkNorms:
    """A norm on each head of q and of k."""
    return QkNorms(
        NormSpec("self_attn.q_norm", head_dim(config), config.rms_norm_eps, adds_one),
        NormSpec("self_attn.k_norm", head_dim(config), config.rms_norm_eps, adds_one),
    )


def mlp(config: Any, activation_field: str = "hidden_act", **differences: Any) -> MlpSpec:
    """`differences` are fields of MlpSpec."""
    usual = {
        "hidden": config.hidden_size,
        "intermediate": getattr(config, "intermediate_size", None),
        "gelu": _is_gelu(config, activation_field),
    }
    return MlpSpec(**usual | differences)


def router(config: Any, experts: int, active_field: str = "num_experts_per_tok", **differences: Any) -> RouterSpec:
    """`differences` are fields of RouterSpec."""
    active = getattr(config, active_field)
    if not 0 < active <= experts:
        raise NotFusable.because_of(config, active_field)
    usual = {"module": "mlp.gate", "hidden": config.hidden_size, "experts": experts, "active": active}
    return RouterSpec(**usual | differences)


def routed_experts(
    config: Any, router: RouterSpec, intermediate: int, activation_field: str = "hidden_act", **differences: Any
) -> RoutedExpertsSpec:
    """`differences` are fields of RoutedExpertsSpec."""
    usual: dict[str, Any] = {
        "module": "mlp.experts",
        "hidden": router.hidden,
        "intermediate": intermediate,
        "experts": router.experts,
        "active": router.active,
        "activation": Activation(gelu=_is_gelu(config, activation_field)),
    }
    return RoutedExpertsSpec(**usual | differences)


def norm(config: Any, module: str, adds_one: bool = False) -> NormSpec:
    return NormSpec(module, config.hidden_size, config.rms_norm_eps, adds_one)


def pre_norm_layer(
    config: Any, mixer: PartSpec, feed_forward: PartSpec, scale: float = 1.0, adds_one: bool = False
) -> LayerSpec:
    """The usual layer, with a norm before each of its two parts."""
    return LayerSpec(
        (
            BranchSpec(mixer, norm_before=norm(config, "input_layernorm", adds_one), scale=scale),
            BranchSpec(feed_forward, norm_before=norm(config, "post_attention_layernorm", adds_one), scale=scale),
        )
    )


def _is_gelu(config: Any, activation_field: str) -> bool:
    activation = getattr(config, activation_field)
    if activation not in (*_SILU, *_TANH_GELU):
        raise NotFusable.because_of(config, activation_field)
    return activation in _TANH_GELU


def _rope(config: Any, layer: int, allows_partial: bool) -> str:
    is_by_layer_type = any(isinstance(value, dict) for value in config.rope_parameters.values())
    name = config.layer_types[layer] if is_by_layer_type else ONLY_ROPE
    rope = config.rope_parameters[name] if is_by_layer_type else config.rope_parameters
    # Proportional RoPE has an angle for every pair of a head, which is 0 for those that it leaves alone.
    is_partial = rope.get("partial_rotary_factor", 1) != 1 and rope.get("rope_type") != "proportional"
    if rope.get("rope_type") not in _ROPE_TYPES or (is_partial and not allows_partial):
        raise NotFusable.because_of(config, "rope_parameters")
    return name
