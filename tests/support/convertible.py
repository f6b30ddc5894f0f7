"""Tiny models that llama.cpp's converter accepts, and a quick way to run it.

It knows byte-level tokenizers only by a hash of their output, so those models get SmolLM2's.
"""

import functools
import io
import os
import runpy
import struct
import subprocess
import sys
import traceback

import sentencepiece
import transformers

from engine.export.gguf.llama_cpp import DEFAULT_FOLDER
from tests.support import tiny

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
QWEN_TOKENS = 151_643  # without the control tokens
PIECES = 384  # with the two tokens that are added


@functools.cache
def _sentencepiece_model(bos):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([tiny._CORPUS]),
        model_writer=model,
        model_type="bpe",
        vocab_size=PIECES - 2,
        byte_fallback=True,
        bos_piece=bos,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return model.getvalue()


def _tokenizer(folder, tokenizer_class):
    if tokenizer_class is None:
        return transformers.AutoTokenizer.from_pretrained(SMOLLM)
    if tokenizer_class == "Qwen2Tokenizer":
        # transformers splits text in Qwen's way for these families, so only Qwen's own vocabulary has a known hash.
        return transformers.Qwen2Tokenizer(*_qwen_vocabulary())
    bos = "<bos>" if tokenizer_class == "GemmaTokenizer" else "<s>"
    (folder / "tokenizer.model").write_bytes(_sentencepiece_model(bos))
    special = {"bos_token": bos, "eos_token": "</s>", "pad_token": "<unk>", "mask_token": None}
    return getattr(transformers, tokenizer_class).from_pretrained(folder, add_bos_token=True, **special)


def _qwen_vocabulary():
    """From the files of llama.cpp's own tests."""
    data = (DEFAULT_FOLDER / "models/ggml-vocab-qwen2.gguf").read_bytes()
    tokens = _strings(data, b"tokenizer.ggml.tokens")[:QWEN_TOKENS]
    merges = _strings(data, b"tokenizer.ggml.merges")
    return {token: id_ for id_, token in enumerate(tokens)}, [tuple(merge.split(" ")) for merge in merges]


def _strings(gguf, key):
    """The gguf package takes several seconds for this."""
    file = io.BytesIO(gguf[gguf.index(key) + len(key) :])
    _, _, count = struct.unpack("<IIQ", file.read(16))
    return [file.read(int.from_bytes(file.read(8), "little")).decode() for _ in range(count)]


def write_model(folder, tokenizer_class=None, template=tiny.CHATML, tokens=("<|im_start|>", "<|im_end|>"), **fields):
    """With Llama's or Gemma's `tokenizer_class`, the tokenizer is SentencePiece's, and adds BOS to plain text."""
    folder.mkdir(exist_ok=True)
    tokenizer = _tokenizer(folder, tokenizer_class)
    tokenizer.add_tokens(list(tokens), special_tokens=True)
    tokenizer.chat_template = template
    sizes = {"vocab_size": len(tokenizer), "bos_token_id": 1, "eos_token_id": 2}
    text = fields.get("text_config", fields)
    if "vocab_size_per_layer_input" in text:
        sizes["vocab_size_per_layer_input"] = sizes["vocab_size"]
    tiny.write_model(folder, **fields | ({"text_config": text | sizes} if "text_config" in fields else sizes))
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
