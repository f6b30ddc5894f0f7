"""What a family's file declares."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedConfig

from engine.layers.layer_spec import LayerSpec
from engine.weights.spec import NormSpec, TableSpec

# Fields that every family implements, or that leave the maths alone. A run names the dropouts, which stay off.
_COMMON_FIELDS = {
    "attention_dropout",
    "bos_token_id",
    "eos_token_id",
    "head_dim",
    "hidden_act",
    "hidden_size",
    "initializer_range",
    "intermediate_size",
    "max_position_embeddings",
    "num_attention_heads",
    "num_hidden_layers",
    "num_key_value_heads",
    "pad_token_id",
    "pretraining_tp",
    "rms_norm_eps",
    "rope_parameters",
    "tie_word_embeddings",
    "use_cache",
    "vocab_size",
}


class NotFusable(Exception):
    """The config asks for something that the fused layers do not implement. The model takes the generic path."""

    @classmethod
    def because_of(cls, config: Any, field: str) -> "NotFusable":
        return cls(f"config.json has {field} = {getattr(config, field)}")


@dataclass(frozen=True)
class Ends:
    """What a model does before its first layer and after its last."""

    embedding_scale: float = 1.0
    table: TableSpec | None = None  # of the per-layer inputs
    final_norm_adds_one: bool = False
    logit_scale: float = 1.0
    logit_cap: float | None = None


@dataclass(frozen=True)
class Architecture:
    """One model, composed of parts."""

    layers: tuple[LayerSpec, ...]
    final_norm: NormSpec
    ends: Ends


@dataclass(frozen=True)
class NormClass:
    """One of transformers' RMSNorm classes, which `fuse` can run on our kernel."""

    name: str
    adds_one: bool = False  # it multiplies by 1 + weight
    keeps_input_dtype: bool = False  # otherwise an fp32 weight makes its output fp32


@dataclass(frozen=True)
class Wrapper:
    """A multimodal wrapper that is known to scale and cap the logits as its text model's own class does."""

    model_type: str
    placeholder_fields: tuple[str, ...]  # of its config: the image and audio tokens, which it looks up as padding


@dataclass(frozen=True)
class Family:
    model_type: str
    # Both take the config of the text model.
    layer: Callable[[Any, int], LayerSpec]
    ends: Callable[[Any], Ends] | None = None
    config_fields: tuple[str, ...] = ()  # those beyond the common ones that the two read, or may leave aside
    norm_classes: tuple[NormClass, ...] = ()
    mlp_classes: tuple[str, ...] = ()  # transformers' gated MLPs with separate gate and up, for `fuse`
    wrapper: Wrapper | None = None

    def architecture(self, config: Any) -> Architecture:
        """Any other field of the config's class, such as one that a later transformers adds, must be at its default."""
        known = {*_COMMON_FIELDS, *self.config_fields, *PreTrainedConfig().to_dict()}
        layers = tuple(self.layer(config, number) for number in range(config.num_hidden_layers))
        for field, default in type(config)().to_dict().items():
            if field not in known and (getattr(config, field, None) or None) != (default or None):
                raise NotFusable.because_of(config, field)
        ends = self.ends(config) if self.ends else Ends()
        final_norm = NormSpec("norm", config.hidden_size, config.rms_norm_eps, ends.final_norm_adds_one)
        return Architecture(layers, final_norm, ends)
