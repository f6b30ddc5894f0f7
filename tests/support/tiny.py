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

VOCAB = 320
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_CORPUS = (
    "the user asks and the assistant answers: what is the capital of France? Paris is. say hello, hello there! "
    "one two three four five six seven eight nine ten, think first and then reply with a number or a word"
)


@functools.cache
def _trained_core():
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator([_CORPUS], trainer)
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return core.to_str()


def make_tokenizer(template=CHATML):
    """It adds BOS to plain text, and its pad token is its end token."""
    core = Tokenizer.from_str(_trained_core())
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=template
    )
    assert len(tokenizer) == VOCAB
    return tokenizer


def write_model(folder, family="llama", shard_size="1GB", **fields):
    shape = {
        "vocab_size": VOCAB, "hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 3,
        "num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1, "bos_token_id": 0,
        "eos_token_id": 1,
    }  # fmt: skip
    fields = fields | {"text_config": shape | fields["text_config"]} if "text_config" in fields else shape | fields
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **fields))
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            parameter.data.normal_(float(bool(re.search(r"(norm|ln_)\w*\.weight", name))), 0.2)
    if (padding := model.get_input_embeddings().padding_idx) is not None:
        model.get_input_embeddings().weight.data[padding].normal_(0, 0.1)  # it starts at zero, but trained ones are not
    model.save_pretrained(folder, max_shard_size=shard_size)
    make_tokenizer().save_pretrained(folder)
    return folder


def write_adapter(base, folder, **fields):
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    linear = torch.nn.Linear | transformers.Conv1D
    inner = [name for name, module in model.named_modules() if isinstance(module, linear) and re.search(r"\.\d", name)]
    if "text_config" in model.config.sub_configs:
        targets = [name for name in inner if "language_model" in name]
    else:
        targets = sorted({name.split(".")[-1] for name in inner} - {"dt_proj", "out_proj"})  # PEFT refuses Mamba's
    torch.manual_seed(1)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": targets} | fields)
    model = peft.get_peft_model(model, config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name or "lora_embedding_A" in name:
            parameter.data.normal_(0, 0.05)
    model.save_pretrained(folder)
    return folder


def make_rows(targets=(1, 3, 9, 27), seed=0, longest_prompt=6, vocab=VOCAB):
    """One row for each count of labelled tokens."""
    random, rows = np.random.default_rng(seed), []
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
