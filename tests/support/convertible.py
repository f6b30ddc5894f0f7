"""Tiny models that llama.cpp's converter accepts, and a quick way to run it.

It knows byte-level tokenizers only by a hash of their output, so those models get SmolLM2's.
"""

import functools
import io
import os
import runpy
import subprocess
import sys
import traceback

import sentencepiece
import transformers

from tests.support import tiny

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM_VOCAB = 49152
PIECES = 384  # with the two tokens that are added


@functools.cache
def _sentencepiece_model():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([tiny._CORPUS]),
        model_writer=model,
        model_type="bpe",
        vocab_size=PIECES - 2,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return model.getvalue()


def write_model(folder, tokenizer_class=None, template=tiny.CHATML, **fields):
    """With a `tokenizer_class`, the tokenizer is SentencePiece's, and adds BOS to plain text."""
    sizes = {"vocab_size": PIECES if tokenizer_class else SMOLLM_VOCAB, "bos_token_id": 1, "eos_token_id": 2}
    text = fields.get("text_config", fields)
    if "vocab_size_per_layer_input" in text:
        sizes["vocab_size_per_layer_input"] = sizes["vocab_size"]
    tiny.write_model(folder, **fields | ({"text_config": text | sizes} if "text_config" in fields else sizes))
    for path in [*folder.glob("tokenizer*"), folder / "chat_template.jinja"]:
        path.unlink()
    if tokenizer_class:
        (folder / "tokenizer.model").write_bytes(_sentencepiece_model())
        special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>", "mask_token": None}
        tokenizer = getattr(transformers, tokenizer_class).from_pretrained(folder, add_bos_token=True, **special)
        tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return folder


def run_in_fork(command, cwd, **options):
    """As subprocess.run, but a Python script runs in a fork, which has imported torch and transformers already."""
    if command[0] != sys.executable:
        return subprocess.run(command, cwd=cwd, **options)
    reader, writer = os.pipe()
    if child := os.fork():
        os.close(writer)
        with open(reader, errors="replace") as pipe:
            stderr = pipe.read()
        return subprocess.CompletedProcess(command, os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), "", stderr)
    status = 1
    try:
        sys.stderr = open(writer, "w", buffering=1)  # noqa: SIM115
        sys.modules["logging"].root.handlers.clear()
        os.chdir(cwd)
        sys.argv = command[1:]
        sys.path.insert(0, os.path.dirname(command[1]))
        runpy.run_path(command[1], run_name="__main__")
        status = 0
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(status)
