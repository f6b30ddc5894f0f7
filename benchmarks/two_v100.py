"""configs/two-v100.yaml at full size under `accelerate launch`: two ranks on one card, each held to 15 GiB and to
a V100's code paths. It shows that the run fits, not how fast it is. Other arguments go to `lorafleet train`.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import tokenizers
import transformers

from benchmarks.shapes import SHAPES, write_model

ADDED_TOKENS, LENGTH, ROWS, STEPS = 8000, 2048, 8, 4


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, default=Path("outputs/shapes"), help="where the checkpoint is kept")
    arguments, flags = parser.parse_known_args()
    vocab = SHAPES["mistral-7b"]["vocab_size"]
    words = tokenizers.models.WordLevel({f"w{number}": number for number in range(vocab)}, unk_token="w0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    model = write_model("mistral-7b", arguments.models / "two-v100", tokenizer)
    with tempfile.TemporaryDirectory() as folder:
        tokens, data, generator = Path(folder, "tokens.txt"), Path(folder, "rows.jsonl"), random.Random(0)
        tokens.write_text("".join(f"<new{number}>\n" for number in range(ADDED_TOKENS)))
        # Each row starts with BOS, as real ones do.
        rows = ({"input_ids": [1, *generator.choices(range(vocab + ADDED_TOKENS), k=LENGTH - 1)]} for _ in range(ROWS))
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        launcher = [sys.executable, "-m", "accelerate.commands.launch", "--config_file=launch/accelerate/fsdp.yaml"]
        settings = {"model": model, "data": data, "add_tokens": tokens, "output_dir": Path(folder, "run")}
        settings |= {"global_batch_size": ROWS, "max_steps": STEPS}
        command = [*launcher, "-m", "benchmarks.shared_card", "15", "7.0", "configs/two-v100.yaml"]
        sys.exit(
            subprocess.run([*command, *(f"--{key}={value}" for key, value in settings.items()), *flags]).returncode
        )


if __name__ == "__main__":
    main()
