"""Tiny random models, adapters with non-zero B, a tokenizer and rows."""

import functools
import json
import re

import numpy as np
import peft
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import engine
from engine.model.paths import spec_of

VOCAB = 320
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
# The names of the modules that the engine stores with a layer.
IN_A_LAYER = re.compile(r"\.\d|per_layer_model_projection")
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 192,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
_CORPUS = (
    "the user asks and the assistant answers: what is the capital of France? Paris is. say hello, hello there! "
    "one two three four five six seven eight nine ten, think first and then reply with a number or a word"
)


@functools.cache
def _trained_bpe_json():
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    special = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    bpe.train_from_iterator([_CORPUS], trainer)
    bpe.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return bpe.to_str()


def make_tokenizer(template=CHATML):
    """It adds BOS to plain text, and its pad token is its end token."""
    bpe = Tokenizer.from_str(_trained_bpe_json())
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=template
    )
    assert len(tokenizer) == VOCAB
    return tokenizer


def auto_class(config):
    """AutoModelForCausalLM, or the class of the multimodal wrapper where that has no model for the config."""
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    return transformers.AutoModelForMultimodalLM


def load_model(folder, **options):
    return auto_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(folder, **options)


def write_model(folder, family="llama", shard_size="1GB", **fields):
    """With a `text_config` among the fields, it is a multimodal model, which is saved with its towers."""
    if "text_config" in fields:
        config = transformers.AutoConfig.for_model(family, **fields | {"text_config": _SHAPE | fields["text_config"]})
        model_class = transformers.AutoModelForMultimodalLM
    else:
        config = transformers.AutoConfig.for_model(family, **_SHAPE | fields)
        model_class = transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    model = model_class.from_config(config)
    # Norms start at one and biases at zero, which would hide a missing one.
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            mean = 1.0 if re.search(r"(norm|ln_)\w*\.weight", name) else 0.0
            parameter.data.normal_(mean, 0.2)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.5)
    _vary_experts(model)
    # Scores that are not scaled make a random model's softmax so sharp that it magnifies rounding.
    for module in model.modules():
        if getattr(module, "scaling", None) == 1 and hasattr(module, "k_norm"):
            module.k_norm.weight.data *= module.head_dim**-0.5
    # The padding token's row starts at zero too, but is not zero in trained models.
    embedding = model.get_input_embeddings()
    if embedding.padding_idx is not None:
        embedding.weight.data[embedding.padding_idx].normal_(0, 0.1)
    model.save_pretrained(folder, max_shard_size=shard_size)
    make_tokenizer().save_pretrained(folder)
    return folder


def is_router(name, tensor):
    return bool(re.search(r"\.(gate|router|router\.proj)\.weight$", name)) and tensor.ndim == 2


def _vary_experts(model):
    """Routers and their corrections start at zero or one in some families, and so do the experts' biases.

    The last expert never gets a token, if it has a bias or if a token takes fewer than half of the experts: its logit
    is zero, and the others' come in pairs of opposite sign.
    """
    for name, tensor in model.state_dict().items():
        if is_router(name, tensor):
            tensor.normal_(0, 0.2)
            pairs = (len(tensor) - 1) // 2
            tensor[pairs : 2 * pairs] = -tensor[:pairs]
            tensor[-1] = 0
        elif re.search(r"experts\.\w+_bias$", name):
            tensor.normal_(0, 0.2)
        elif name.endswith(("router.scale", "router.per_expert_scale")):
            tensor.uniform_(0.5, 1.5)
        elif name.endswith(("e_score_correction_bias", "router.bias")):
            tensor.normal_(0, 0.1)
            tensor[..., -1] = -30


def write_adapter(base, folder, model=None, **fields):
    """PEFT's adapter on the text model's linear layers, and on its experts if it takes the fused path.

    `model` is the base, if another class is to load it.
    """
    if model is None:
        model = load_model(base)
    torch.manual_seed(1)
    defaults = {"r": 4, "lora_alpha": 8, "target_modules": _linear_targets(model)}
    if "target_modules" not in fields and _has_fused_experts(model):
        defaults["target_parameters"] = EXPERTS
    config = peft.LoraConfig(**defaults | fields)
    model = peft.get_peft_model(model, config)
    if "target_parameters" in defaults:
        # PEFT shortens a long list of names, and on loading would take the short ones to mean the experts.
        config.target_modules = set(defaults["target_modules"])
    for name, parameter in model.named_parameters():
        if "lora_B" in name or "lora_embedding_A" in name:
            parameter.data.normal_(0, 0.05)
    model.save_pretrained(folder)
    return folder


def _has_experts(model):
    return any(name.endswith(EXPERTS[0]) for name, _ in model.named_parameters())


def _has_fused_experts(model):
    return _has_experts(model) and spec_of(model.config, "tiny").why_generic is None


def _linear_targets(model):
    in_layers = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | transformers.Conv1D) and IN_A_LAYER.search(name)
    }
    if "text_config" in model.config.sub_configs:
        text_modules = set(model.get_decoder().modules())
        return [name for name, module in in_layers.items() if module in text_modules]
    if _has_experts(model):
        return list(in_layers)  # PEFT may take short names to mean the experts too
    return sorted({name.split(".")[-1] for name in in_layers} - {"dt_proj", "out_proj"})  # PEFT refuses Mamba's


def make_rows(targets=(1, 3, 9, 27), seed=0, longest_prompt=6, vocab=VOCAB):
    """One row for each count of tokens that are trained on."""
    random = np.random.default_rng(seed)
    rows = []
    for count in targets:
        prompt = int(random.integers(longest_prompt) + 1)
        ids = random.integers(0, vocab, prompt + count)
        rows.append(engine.Example(ids, np.where(np.arange(len(ids)) < prompt, -100, ids)))
    return rows


def write_jsonl(path, rows):
    as_dicts = [
        {"input_ids": row.input_ids.tolist(), "labels": row.labels.tolist()} if isinstance(row, engine.Example) else row
        for row in rows
    ]
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in as_dicts), encoding="utf-8")
    return path
