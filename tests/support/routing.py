"""Which experts the tokens take, and models in which rounding cannot change that."""

import re
from contextlib import contextmanager

import torch

from tests.support import tiny

_MARK = 4.0  # in the residual stream, to whose other columns a layer adds about 1
_WRITES_TO_STREAM = re.compile(r"\.(o_proj|out_proj|down_proj|per_layer_projection)(\.weight|\.bias|_bias)?$")
_LOGIT = 2.5


def _is_experts(module):
    return type(module).__name__.endswith("Experts")


@contextmanager
def recorded_choices(model):
    """Of transformers' model: for each layer with experts, the `[tokens, active]` choices of each of its passes."""
    choices = {module: [] for module in model.modules() if _is_experts(module)}
    hooks = [
        module.register_forward_pre_hook(lambda module, inputs: choices[module].append(inputs[1])) for module in choices
    ]
    yield list(choices.values())
    for hook in hooks:
        hook.remove()


def write_with_separated_routing(base, folder):
    """A copy of the model in which a token's id decides its experts by a wide margin. Returns those of each id.

    In a random model, 16 bits change a few tokens' experts, which outweighs all other errors. Here the embedding's
    first columns mark the experts. No frozen matrix adds to those, and the routers read mostly them.
    """
    model = tiny.load_model(base)
    config = model.config.get_text_config()
    model.config.tie_word_embeddings = config.tie_word_embeddings = False
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.data.clone())
    routers = [values for name, values in model.state_dict().items() if tiny.is_router(name, values)]
    experts = len(routers[0])
    active = getattr(config, "top_k_experts", None) or config.num_experts_per_tok

    # Neighbours, which lie in few groups. The last expert stays without tokens.
    chosen = (torch.arange(tiny.VOCAB) % (experts - active))[:, None] + torch.arange(active)
    marks = torch.full((tiny.VOCAB, experts), -_MARK).scatter_(1, chosen, _MARK)
    embedding = model.get_input_embeddings()
    scale = getattr(embedding, "embed_scale", getattr(config, "embedding_multiplier", 1))
    embedding.weight.data[:, :experts] = marks / scale

    for name, values in model.state_dict().items():
        if name.endswith("layer_scalar"):
            values.clamp_(min=0.9)  # it would let the marks fade
        elif _WRITES_TO_STREAM.search(name):
            owner = model.get_submodule(name.rpartition(".")[0])
            has_outputs_last = name.endswith("bias") or getattr(owner, "is_transposed", False)
            values.narrow(-1 if has_outputs_last else -2, 0, experts).zero_()

    normalized_mark = (config.hidden_size / experts) ** 0.5
    for router in routers:
        router *= 0.1
        router[:, :experts] = torch.eye(experts) * _LOGIT / normalized_mark
        if getattr(config, "enable_moe_block", False):
            router *= config.hidden_size**0.5  # which Gemma 4 divides its router's input by
    model.save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return chosen
