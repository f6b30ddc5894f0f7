"""A model family as data: the fields of a Hugging Face config that the block needs."""

from dataclasses import dataclass
from typing import Any

from engine.errors import InputError

FAMILIES = ("llama", "mistral")
EMBEDDING, HEAD, FINAL_NORM = "model.embed_tokens", "lm_head", "model.norm"
NORMS = ("input_layernorm", "post_attention_layernorm")
_ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "longrope", "llama3")


@dataclass(frozen=True)
class Joined:
    """Projections of one input, which run as one product."""

    inputs: int
    outputs: dict[str, int]  # by module name within the layer, in the order of their rows
    bias: bool

    @property
    def rows(self) -> int:
        return sum(self.outputs.values())

    def row_ranges(self) -> dict[str, slice]:
        ranges, start = {}, 0
        for name, size in self.outputs.items():
            ranges[name], start = slice(start, start + size), start + size
        return ranges


@dataclass(frozen=True)
class ModelSpec:
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    norm_eps: float
    tied: bool
    window: int | None
    attention_bias: bool
    mlp_bias: bool

    @classmethod
    def from_config(cls, config: Any, name: str) -> "ModelSpec":
        """A field that changes the maths and that the block lacks is refused, never ignored."""
        rope, layer_types = config.rope_parameters, set(getattr(config, "layer_types", None) or ())
        supported = {
            "hidden_act": config.hidden_act in ("silu", "swish"),
            "attention_dropout": not config.attention_dropout,
            "rope_parameters": rope.get("partial_rotary_factor", 1.0) == 1.0 and rope.get("rope_type") in _ROPE_TYPES,
            "layer_types": len(layer_types) <= 1,
            "num_key_value_heads": config.num_attention_heads % config.num_key_value_heads == 0,
        }
        for field, is_supported in supported.items():
            if not is_supported:
                raise InputError(
                    f"model {name}: config.json has {field} = {getattr(config, field)}, which is not supported. "
                    "Use a standard Llama or Mistral model."
                )
        is_llama = config.model_type == "llama"
        return cls(
            layers=config.num_hidden_layers,
            hidden=config.hidden_size,
            intermediate=config.intermediate_size,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=config.head_dim or config.hidden_size // config.num_attention_heads,
            vocab=config.vocab_size,
            norm_eps=config.rms_norm_eps,
            tied=config.tie_word_embeddings,
            window=None if is_llama or "full_attention" in layer_types else config.sliding_window,
            attention_bias=is_llama and config.attention_bias,
            mlp_bias=is_llama and config.mlp_bias,
        )

    @property
    def products(self) -> dict[str, Joined]:
        q, kv, mlp = self.heads * self.head_dim, self.kv_heads * self.head_dim, self.intermediate
        qkv = {"self_attn.q_proj": q, "self_attn.k_proj": kv, "self_attn.v_proj": kv}
        return {
            "qkv": Joined(self.hidden, qkv, self.attention_bias),
            "o": Joined(q, {"self_attn.o_proj": self.hidden}, self.attention_bias),
            "gate_up": Joined(self.hidden, {"mlp.gate_proj": mlp, "mlp.up_proj": mlp}, self.mlp_bias),
            "down": Joined(mlp, {"mlp.down_proj": self.hidden}, self.mlp_bias),
        }

    @property
    def layer_size(self) -> int:
        return sum(joined.inputs * joined.rows for joined in self.products.values())

    @property
    def attention_parity(self) -> float:
        """The row length at which attention needs as many operations as a layer's products."""
        return 4 * self.layer_size / (7 * self.heads * self.head_dim)

    def modules(self) -> dict[str, tuple[int, int]]:
        """Each module that can take an adapter, with its outputs and inputs, in the order of the adapters' buffer."""
        projections = {
            f"{layer_name(layer)}.{name}": (outputs, joined.inputs)
            for layer in range(self.layers)
            for joined in self.products.values()
            for name, outputs in joined.outputs.items()
        }
        return {EMBEDDING: (self.hidden, self.vocab), **projections, HEAD: (self.vocab, self.hidden)}


def layer_name(layer: int) -> str:
    return f"model.layers.{layer}"
