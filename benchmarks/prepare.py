"""Time and peak memory of preparing 100,000 and 1,000,000 rows, at the first start and at the second.

usage: python -m benchmarks.prepare ALPACA.json [--model NAME]

The rows are those of the file, numbered so that no two are equal. A start is what `train` does with its data before
it loads weights, in a new process. The time leaves out the imports, which would flatter the ratio. The memory includes
them.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path


def start(model, data):
    from engine.config.schema import Config
    from engine.model.definition import ModelDefinition
    from engine.objectives.registry import choose_objective
    from engine.training.loop.dataset import Dataset

    config = Config(model=model, data=data, cache_dir=Path(data).parent)
    definition = ModelDefinition.from_settings(config)
    began = time.perf_counter()
    rows = Dataset.read(config, definition)
    choose_objective(config, rows.has_pairs).workload(rows.train, rows.held_out, definition.spec)
    rows.train.digest()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(json.dumps([time.perf_counter() - began, peak, int(rows.train.of_rows("length").sum())]))


def write_rows(path, rows, count, as_array):
    opening, separator, closing = ("[", ",", "]") if as_array else ("", "\n", "")
    with path.open("w") as file:
        file.write(opening)
        for number, row in enumerate(islice(cycle(rows), count)):
            if number > 0:
                file.write(separator)
            file.write(json.dumps(row | {"instruction": f"{number}. {row['instruction']}"}))
        file.write(closing)


def measure(model, rows, count, as_array):
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "rows.json")
        write_rows(data, rows, count, as_array)
        command = [sys.executable, "-c", f"from benchmarks.prepare import start; start({model!r}, {str(data)!r})"]
        first, peak, tokens = json.loads(subprocess.check_output(command))
        second, second_peak, _ = json.loads(subprocess.check_output(command))
    cells = f"{count:,} | {tokens:,} | {first:.1f} s | {peak:.2f} GiB | {second:.1f} s | {second_peak:.2f} GiB"
    print(f"| {cells} |", flush=True)
    return first


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--array", action="store_true", help="one JSON array on one line, in place of JSON lines")
    arguments = parser.parse_args()
    rows = json.loads(arguments.data.read_text(encoding="utf-8"))
    print("| rows | tokens | first start | peak | second start | peak |\n|---|---|---|---|---|---|")
    few = measure(arguments.model, rows, arguments.rows // 10, arguments.array)
    many = measure(arguments.model, rows, arguments.rows, arguments.array)
    print(f"Ten times the rows take {many / few:.1f} times as long.")


if __name__ == "__main__":
    main()
