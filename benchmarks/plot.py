"""The README's plot, from the JSON that benchmarks.table writes. It needs matplotlib."""

import argparse
import json
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("image", type=Path)
    arguments = parser.parse_args()
    table = json.loads(arguments.results.read_text())
    table = {name: row for name, row in table.items() if row["unsloth"] and "error" not in row["lorafleet"]}
    ours = [row["lorafleet"]["tokens_per_second"] for row in table.values()]
    theirs = [max(result["tokens_per_second"] for result in row["unsloth"]) for row in table.values()]
    figure = Figure((7, 0.8 + 0.45 * len(table)), layout="constrained")
    axes, places = figure.subplots(), range(len(table))
    bars = axes.barh([place - 0.2 for place in places], ours, 0.4, label="lorafleet", color="#1f6fb2")
    axes.barh([place + 0.2 for place in places], theirs, 0.4, label="Unsloth", color="#b8bec6")
    axes.bar_label(bars, [f"{a / b:.2f}x" for a, b in zip(ours, theirs, strict=True)], padding=3)
    axes.set(yticks=places, yticklabels=list(table), xlabel="tokens per second")
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(arguments.image, metadata={"Date": None})


if __name__ == "__main__":
    main()
