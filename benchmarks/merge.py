"""How much of an adapter's gain in loss its merged model keeps.

usage: python -m benchmarks.merge RUN_DIR ROWS

All three models compute in fp32, so only the merged weights' rounding differs.
"""

import sys
import tempfile
from pathlib import Path

import peft
import torch
import transformers

import engine
from engine.cli import merge


@torch.no_grad()
def mean_loss(model, rows):
    total = 0.0
    for row in rows:
        ids = torch.tensor(row.input_ids).long()[None]
        labels = torch.tensor(row.labels).long()[None]
        total += model(input_ids=ids, labels=labels).loss.item() * row.target_count
    return total / sum(row.target_count for row in rows)


def main(run, data):
    rows = engine.read_examples(data, transformers.AutoTokenizer.from_pretrained(run))
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(run, dtype=torch.float32)
    with_adapter = mean_loss(adapted, rows)
    with adapted.disable_adapter():
        base = mean_loss(adapted, rows)
    with tempfile.TemporaryDirectory() as folder:
        merge.run([run, folder])
        stored = transformers.AutoModelForCausalLM.from_pretrained(Path(folder))
        dtype = stored.dtype
        merged = mean_loss(stored.float(), rows)
    nearest = mean_loss(adapted.merge_and_unload().to(dtype).float(), rows)
    print(f"Loss of the base {base:.4f}, and with the adapter {with_adapter:.4f}. Merged in {dtype}:")
    for name, loss in (("lorafleet merge", merged), ("rounded to nearest", nearest)):
        print(f"  {name}: {loss:.4f}, {(base - loss) / (base - with_adapter):.0%} of the gain")


if __name__ == "__main__":
    main(*sys.argv[1:])
