"""The README's plot, from the JSON that benchmarks.table writes. It needs matplotlib."""

import argparse
import json
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.shapes import SHAPES

TITLES = {
    "16-bit": "Llama-3-8B, 16 bits",
    "nf4": "NF4",
    "16-bit-dropout": "16 bits, dropout",
    "nf4-dropout": "NF4, dropout",
    "nf4-lean": "NF4, gradient checkpointing",
    "nf4-16k": "NF4, one row of 16,384",
    "512": "One row of 512",
    "1b": "Llama-3.2-1B",
    "alpaca": "Alpaca rows, NF4",
    "fp8": "FP8, against 16 bits",
    "fp8-both": "FP8",
    "gemma-4-e4b": "Gemma 4 E4B",
    "qwen3.5-4b": "Qwen3.5-4B",
    "qwen3.5-9b": "Qwen3.5-9B",
    "qwen3.5-16k": "Qwen3.5-9B, NF4, one row of 16,384",
    "qwen3.5-alpaca": "Qwen3.5-4B, Alpaca rows, NF4",
    "qwen3-moe": "Qwen3-30B-A3B",
    "qwen3-moe-experts": "Qwen3-30B-A3B, adapters on experts",
    "qwen3-moe-nf4": "Qwen3-30B-A3B, NF4",
    "qwen3-moe-nf4-experts": "Qwen3-30B-A3B, NF4, adapters on experts",
    "gpt-oss": "gpt-oss-20b, 16 bits",
    "gpt-oss-mxfp4": "gpt-oss-20b, MXFP4",
}


def title(name, result):
    text = TITLES.get(name, name)
    layers = result.get("layers")
    if layers and layers < SHAPES[result["shape"]]["num_hidden_layers"]:
        return f"{text} ({layers} layers)"
    return text


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("image", type=Path)
    arguments = parser.parse_args()
    table = {name: row for path in arguments.results for name, row in json.loads(path.read_text()).items()}
    table = {name: row for name, row in table.items() if row["unsloth"] and "error" not in row["lorafleet"]}
    ours = [row["lorafleet"]["tokens_per_second"] for row in table.values()]
    theirs = [max(result["tokens_per_second"] for result in row["unsloth"]) for row in table.values()]
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    figure = Figure((7, 0.8 + 0.3 * len(table)), layout="constrained")
    axes = figure.subplots()
    titles = [title(name, row["lorafleet"]) for name, row in table.items()]
    bars = axes.barh(titles, ratios, 0.65, color="#1f6fb2")
    axes.bar_label(bars, [f"{ratio:.2f}x" for ratio in ratios], padding=3)
    axes.axvline(1, color="#222", linestyle="--", linewidth=1)
    gpus = " and ".join(sorted({row["gpu"] for row in table.values()}))
    axes.set(title=gpus, xlabel="tokens per second, over Unsloth's (dashed)")
    axes.invert_yaxis()
    axes.margins(x=0.15, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(arguments.image, metadata={"Date": None})


if __name__ == "__main__":
    main()
