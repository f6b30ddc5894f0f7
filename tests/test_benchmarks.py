"""The benchmarks of GRPO and of shared prompts still run, and compare like with like. No time is checked."""

import re
import sys

from benchmarks import grpo, grpo_trainers, sharing, workers
from tests.support import tiny


def test_sharing_is_compared_with_the_same_rows_repeated(short_base, monkeypatch, capsys):
    sizes = "--prompts 2 --prompt 40 --answers 3 --pairs 3 --pair-prompt 36 --new 4"
    monkeypatch.setattr(sys, "argv", ["sharing", *sizes.split()])
    monkeypatch.setattr(sharing, "checkpoint", lambda *_: short_base)
    sharing.main()
    printed = capsys.readouterr().out
    repeated_rows, shared_rows, repeated_pairs, shared_pairs = map(int, re.findall(r"(\d+) tokens: training", printed))
    assert (repeated_rows, repeated_pairs) == (6 * 44, 6 * 40)
    assert shared_rows < repeated_rows - 3 * 40
    assert shared_pairs < repeated_pairs - 2 * 36
    errors = re.findall(r"errs by (\S+) with it, and (\S+) without", printed)
    assert len(errors) == 2
    for shared, repeated in errors:
        assert float(shared) <= max(2 * float(repeated), 1e-4)


def test_grpos_trainers_time_equal_steps(short_base, tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "wait_for_quiet", lambda: None)
    data = tmp_path / "prompts.jsonl"
    grpo.write_prompts(data, tiny.make_tokenizer(), 6, 40)
    job = {"model": str(short_base), "data": str(data), "prompts": 2, "answers": 3, "new": 2, "length": 42}
    job |= {"warm_up_steps": 1, "timed_steps": 2, "rows_at_once": 3, "gib": 4, "profile": False}
    job |= {"quantize": "none", "recompute": "none", "dropout": 0.0}
    ours, theirs = [
        job | grpo_trainers.measure(job | {"trainer": name, "folder": str(tmp_path / name)})
        for name in ("lorafleet", "trl-compiled")
    ]
    assert len(ours["steps"]) == len(theirs["steps"]) == 2
    assert len(ours["lengths"]) == 12
    assert ours["trained_parameters"] == theirs["trained_parameters"]
    assert f"{6 * 40 + sum(ours['lengths'][-6:])} tokens" in grpo.describe(ours)
    assert "0 of 12 answers ended early" in grpo.describe(theirs)
