"""Does `lorafleet train` learn as much as transformers + peft, from the same start on the same batches?

Both adapters are scored on the held-out rows by stock PEFT in fp32.
"""

import argparse
import tempfile
import time
from itertools import islice
from pathlib import Path

import peft
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

import engine
from benchmarks.shapes import SHAPES, SMALL_MODEL
from benchmarks.trainers import TARGETS

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MAX_LENGTH = 512
LEARNING_RATE = 2e-4
# Its matrices are large enough for FP8.
STAND_IN = SHAPES["llama-3.2-1b"] | {"num_hidden_layers": 8}


def summed_loss(model, rows):
    """The rows are padded on the right, so causal attention needs no mask."""
    ids = pad_sequence([torch.tensor(row.input_ids).long() for row in rows], batch_first=True)
    labels = pad_sequence([torch.tensor(row.labels).long() for row in rows], batch_first=True, padding_value=-100)
    return model(input_ids=ids.to(DEVICE), labels=labels.to(DEVICE), num_items_in_batch=1, use_cache=False).loss


def fit(model, rows, size, steps, learning_rate, dtype, warmup=0):
    """Train in a plain PyTorch loop. Returns tokens per second, leaving out the first step."""
    parameters = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, learning_rate, weight_decay=0.0, fused=True)
    schedule = transformers.get_scheduler("linear", optimizer, warmup, steps)
    tokens = []
    seconds = []
    for batch in islice(engine.batches(rows, size, shuffle=False, epochs=steps), steps):
        start = time.perf_counter()
        # Padding would change shapes at every step, and cuDNN's attention plans each shape anew.
        with torch.autocast(DEVICE, torch.bfloat16, enabled=dtype == "bf16"), attention_without_cudnn():
            loss = summed_loss(model, batch) / sum(row.target_count for row in batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0).item()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        tokens.append(sum(map(len, batch)))
        seconds.append(time.perf_counter() - start)
    return sum(tokens[1:]) / sum(seconds[1:])


def attention_without_cudnn():
    backends = torch.nn.attention.SDPBackend
    return torch.nn.attention.sdpa_kernel([backends.FLASH_ATTENTION, backends.EFFICIENT_ATTENTION, backends.MATH])


def pretrain(source, text_file, steps, folder):
    """Pretrain a stand-in with the model's tokenizer, for machines that cannot fetch its weights."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    config = transformers.AutoConfig.for_model(**STAND_IN | {"vocab_size": len(tokenizer)})
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    fit(model, engine.read_examples(text_file, tokenizer, MAX_LENGTH), 16, steps, 3e-4, "bf16", warmup=steps // 10)
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def load_peft(base, adapter, dtype="fp32"):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        base, dtype=torch.bfloat16 if dtype == "bf16" else torch.float32
    )
    return peft.PeftModel.from_pretrained(model.to(DEVICE), adapter, is_trainable=True)


@torch.no_grad()
def held_out_loss(base, adapter, rows):
    model = load_peft(base, adapter).eval()
    total = sum(summed_loss(model, batch).item() for batch in engine.batches(sorted(rows, key=len), 4, shuffle=False))
    return total / sum(row.target_count for row in rows)


def compare(arguments, folder):
    torch.manual_seed(0)
    base = arguments.model
    size = arguments.batch
    steps = arguments.steps
    if arguments.pretrain_on:
        base = pretrain(base, arguments.pretrain_on, arguments.pretrain_steps, folder / "base")
    rows = engine.read_examples(arguments.data, transformers.AutoTokenizer.from_pretrained(base), MAX_LENGTH)
    held_out = rows[-arguments.held_out :]
    rows = rows[: -arguments.held_out]
    config = peft.LoraConfig(r=16, lora_alpha=16, target_modules=TARGETS, task_type="CAUSAL_LM")
    start = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config)
    start.save_pretrained(folder / "start")
    del start

    settings = {
        "model": base,
        "data": arguments.data,
        "init_adapter": folder / "start",
        "val_size": arguments.held_out,
        "shuffle": False,
        "global_batch_size": size,
        "max_steps": steps,
        "learning_rate": LEARNING_RATE,
        "max_length": MAX_LENGTH,
        "dtype": arguments.dtype,
    }
    model = load_peft(base, folder / "start", arguments.dtype)
    speeds = {"peft": fit(model, rows, size, steps, LEARNING_RATE, arguments.dtype)}
    model.save_pretrained(folder / "peft")
    for quantize in arguments.quantize:
        name = f"lorafleet-{quantize}"
        timed = engine.train(settings | {"quantize": quantize, "output_dir": folder / name})[1:]
        seconds = sum(line["tokens"] / line["tokens_per_second"] for line in timed)
        speeds[name] = sum(line["tokens"] for line in timed) / seconds

    before = held_out_loss(base, folder / "start", held_out)
    falls = {}
    for name, speed in speeds.items():
        after = held_out_loss(base, folder / name, held_out)
        falls[name] = before - after
        ratio = falls[name] / falls["peft"]
        print(f"{name:15} held-out loss {before:.4f} -> {after:.4f}, {ratio:.4f} of PEFT's fall, {speed:,.0f} tokens/s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a file of training rows")
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--quantize", nargs="+", choices=["none", "nf4", "int8", "fp8"], default=["none"])
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--held-out", type=int, default=64)
    parser.add_argument("--dtype", choices=["bf16", "fp32"], default="bf16" if DEVICE == "cuda" else "fp32")
    parser.add_argument("--pretrain-on", help="text rows; pretrain random weights on them in place of the model's")
    parser.add_argument("--pretrain-steps", type=int, default=100)
    arguments = parser.parse_args()
    if min(arguments.steps, arguments.pretrain_steps) < 2:
        parser.error("the first step is not timed, so --steps and --pretrain-steps need at least 2")
    with tempfile.TemporaryDirectory() as folder:
        compare(arguments, Path(folder))


if __name__ == "__main__":
    main()
