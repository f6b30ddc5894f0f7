"""The families that run on the fused block, as data, and how their configs become its spec."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedConfig

from engine.weights.skeleton import build_skeleton, module_name
from engine.weights.spec import LinearSpec, ModelSpec

_ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "longrope", "llama3")
_GELU = {"silu": False, "swish": False, "gelu_pytorch_tanh": True, "gelu_new": True}
# Fields that the block implements in every family, or that leave the maths alone. The dropouts are named elsewhere.
_UNDERSTOOD = {
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "head_dim",
    "num_key_value_heads", "hidden_act", "hidden_activation", "rms_norm_eps", "tie_word_embeddings", "rope_parameters",
    "max_position_embeddings", "original_max_position_embeddings", "initializer_range", "use_cache", "pretraining_tp",
    "pad_token_id", "bos_token_id", "eos_token_id", "attention_dropout", "resid_pdrop", "embd_pdrop",
    "use_sliding_window", "max_window_layers", "_sliding_window_pattern",
}  # fmt: skip


@dataclass(frozen=True)
class Family:
    # The optional fields that transformers honours in this family. It ignores the others, and so do we.
    reads: tuple[str, ...] = ()
    qkv_bias: bool = False
    joined: bool = False  # q, k and v are one module, and so are gate and up
    partial_rope: bool = False
    head_norms: bool = False  # on each q and k head
    gemma: bool = False  # norms multiply by 1 + weight, and embeddings by sqrt(hidden)
    sandwich: bool = False  # attention's and the MLP's outputs are normalized too
    rope_by_layer: bool = False


_BY_LAYER = ("sliding_window", "layer_types")
_LATER_GEMMA = (*_BY_LAYER, "attention_bias", "query_pre_attn_scalar", "final_logit_softcapping")
FAMILIES = {
    "llama": Family(("attention_bias", "mlp_bias")),
    "mistral": Family(("sliding_window",)),
    "ministral": Family(_BY_LAYER),
    "qwen2": Family(_BY_LAYER, qkv_bias=True),
    "qwen3": Family((*_BY_LAYER, "attention_bias"), head_norms=True),
    "phi3": Family(("sliding_window",), joined=True, partial_rope=True),
    "gemma": Family(("attention_bias",), gemma=True),
    "gemma2": Family((*_LATER_GEMMA, "attn_logit_softcapping"), gemma=True, sandwich=True),
    "gemma3_text": Family(_LATER_GEMMA, head_norms=True, gemma=True, sandwich=True, rope_by_layer=True),
}


@dataclass(frozen=True, kw_only=True)
class BlockSpec(ModelSpec):
    family: Family
    kv_heads: int
    norm_eps: float
    gelu: bool
    windows: tuple[int | None, ...]  # of each layer
    rope_kinds: tuple[str | None, ...]  # which of the model's RoPE tables each layer takes, if it has several
    score_scale: float
    score_cap: float | None
    logit_cap: float | None
    final_norm: str

    @property
    def norms(self) -> dict[str, tuple[str, int]]:
        """A layer's norms by their part in the block, each with its module and width."""
        names = {"attention": "input_layernorm", "mlp": "post_attention_layernorm"}
        if self.family.sandwich:
            names["after_attention"] = names["mlp"]
            names |= {"mlp": "pre_feedforward_layernorm", "after_mlp": "post_feedforward_layernorm"}
        on_heads = {part: (f"self_attn.{part}_norm", self.head_dim) for part in "qk" if self.family.head_norms}
        return {part: (name, self.hidden) for part, name in names.items()} | on_heads

    def norm_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Gemma's are held as 1 + weight, which 16 bits would round."""
        return torch.float32 if self.family.gemma else dtype

    def stream_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The norms after attention and the MLP have large weights, and what they add up to overflows fp16."""
        return torch.float32 if self.family.sandwich and dtype == torch.float16 else dtype


def why_not_fused(config: Any) -> str | None:
    text = config.get_text_config()
    if (family := FAMILIES.get(text.model_type)) is None:
        return f"its type is {config.model_type}"
    ropes = text.rope_parameters.values() if family.rope_by_layer else [text.rope_parameters]
    supported = {
        _activation_field(text): getattr(text, _activation_field(text)) in _GELU,
        "rope_parameters": all(
            rope.get("rope_type") in _ROPE_TYPES and (family.partial_rope or rope.get("partial_rotary_factor", 1) == 1)
            for rope in ropes
        ),
        "layer_types": set(_read(text, "layer_types") or ()) <= {"full_attention", "sliding_attention"},
        "num_key_value_heads": text.num_attention_heads % text.num_key_value_heads == 0,
        # The class that also sees images leaves this field of its text model out.
        "final_logit_softcapping": text is config or not _read(text, "final_logit_softcapping"),
    }
    # Any other field of the class, such as one that a later transformers adds, must be at its default.
    known = {*_UNDERSTOOD, *family.reads, *PreTrainedConfig().to_dict()}
    supported |= {
        field: (getattr(text, field, None) or None) == (default or None)
        for field, default in type(text)().to_dict().items()
        if field not in known
    }
    field = next((field for field, is_supported in supported.items() if not is_supported), None)
    return field and f"config.json has {field} = {getattr(text, field)}"


def block_spec(config: Any) -> BlockSpec:
    text, trunk = config.get_text_config(), "model"
    if text is not config:
        skeleton = build_skeleton(config)
        trunk = module_name(skeleton, skeleton.get_decoder())
    family, hidden, heads, layers = (
        FAMILIES[text.model_type],
        text.hidden_size,
        text.num_attention_heads,
        text.num_hidden_layers,
    )
    head_dim = getattr(text, "head_dim", None) or hidden // heads
    kinds = _read(text, "layer_types") or ["sliding_attention"] * layers
    windows = tuple(_read(text, "sliding_window") if kind == "sliding_attention" else None for kind in kinds)
    return BlockSpec(
        family=family,
        linears=(_products(text, family, head_dim),) * layers,
        hidden=hidden,
        intermediate=text.intermediate_size,
        heads=heads,
        kv_heads=text.num_key_value_heads,
        head_dim=head_dim,
        vocab=text.vocab_size,
        tied=getattr(config, "tie_word_embeddings", False),
        embedding=f"{trunk}.embed_tokens",
        stack=f"{trunk}.layers",
        final_norm=f"{trunk}.norm",
        embedding_scale=hidden**0.5 if family.gemma else 1.0,
        padding_id=text.pad_token_id,
        norm_eps=text.rms_norm_eps,
        gelu=_GELU[getattr(text, _activation_field(text))],
        window=windows[0] if len(set(windows)) == 1 else None,
        windows=windows,
        rope_kinds=tuple(kind if family.rope_by_layer else None for kind in kinds),
        score_scale=(_read(text, "query_pre_attn_scalar") or head_dim) ** -0.5,
        score_cap=_read(text, "attn_logit_softcapping"),
        logit_cap=_read(text, "final_logit_softcapping"),
    )


def _products(text: Any, family: Family, head_dim: int) -> dict[str, LinearSpec]:
    hidden, mlp = text.hidden_size, text.intermediate_size
    q, kv = text.num_attention_heads * head_dim, text.num_key_value_heads * head_dim
    qkv = {"self_attn.q_proj": q, "self_attn.k_proj": kv, "self_attn.v_proj": kv}
    gate_up = {"mlp.gate_proj": mlp, "mlp.up_proj": mlp}
    if family.joined:
        qkv, gate_up = {"self_attn.qkv_proj": q + 2 * kv}, {"mlp.gate_up_proj": 2 * mlp}
    attention_bias, mlp_bias = (bool(_read(text, field)) for field in ("attention_bias", "mlp_bias"))
    return {
        "qkv": LinearSpec(hidden, qkv, attention_bias or family.qkv_bias),
        "o": LinearSpec(q, {"self_attn.o_proj": hidden}, attention_bias),
        "gate_up": LinearSpec(hidden, gate_up, mlp_bias),
        "down": LinearSpec(mlp, {"mlp.down_proj": hidden}, mlp_bias),
    }


def _read(text: Any, field: str) -> Any:
    return getattr(text, field, None) if field in FAMILIES[text.model_type].reads else None


def _activation_field(text: Any) -> str:
    """Gemma 2 renamed it, and its configs still carry the old one."""
    return "hidden_activation" if FAMILIES[text.model_type].sandwich else "hidden_act"
