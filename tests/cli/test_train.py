import os
import re
import subprocess
import sys

import pytest

from engine.cli import train
from engine.config.schema import Config
from tests.support import tiny
from tests.support.ranks import ROOT, run_command, run_to_failure


def assert_one_message(result, text):
    assert result.returncode == 2, result.stderr
    assert result.stderr.startswith("lorafleet: ")
    assert text in result.stderr
    assert result.stderr.count("\n") == 1, result.stderr


def test_help_explains_every_key_without_importing_torch():
    code = "import sys; from engine.cli.main import main; main(['train', '--help']); assert 'torch' not in sys.modules"
    shown = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True, cwd=ROOT).stdout
    assert all(f"--{key} " in shown for key in Config.model_fields)


@pytest.mark.parametrize(
    ("words", "text"),
    [
        (["trian"], "Did you mean 'train'"),
        (["train", "absent.yaml"], "absent.yaml: no such file"),
        (["train", "--nproc", "2", "absent.yaml"], "absent.yaml: no such file"),
        (["train", "--model", "m", "--data", "d", "--lora_rnak", "8", "--nproc", "3"], "--lora_rnak: unknown key"),
        (["train", "--model", "m", "--data", "d", "--nproc", "0"], "--nproc: got '0'"),
        (["doctor", "--seconds", "5"], "together with --benchmark"),
        (["doctor", "--model", "m"], "--model: unexpected argument. Write `lorafleet doctor"),
    ],
)
def test_bad_arguments(words, text):
    assert_one_message(run_command(*words), text)


def test_a_broken_row_is_reported_once_by_two_ranks(base, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"text": "a"}\n{"text": }\n')
    statuses, printed = run_to_failure(2, train.run, ["--model", str(base), "--data", str(tmp_path / "rows.jsonl")])
    assert statuses == [2, 2]
    assert re.fullmatch(r"lorafleet: \S+rows.jsonl, line 2: not valid JSON.*\n", printed)


def test_a_failure_that_only_rank_0_meets_ends_all_ranks(base, adapter, tmp_path):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.make_rows())
    statuses, printed = run_to_failure(2, train.run, [f"--model={base}", f"--data={data}", f"--output_dir={adapter}"])
    assert statuses == [2, 2]
    assert re.fullmatch(r"lorafleet: output_dir: \S+ already holds an adapter.*\n", printed)


def test_triton_without_a_gpu_or_the_interpreter_is_an_error():
    code = "from engine.kernels import *; select_kernels('triton', GpuProfile.detect(torch.device('cpu')), None)"
    env = os.environ | {"TRITON_INTERPRET": "0"}
    failed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT, env=env).stderr
    assert re.search("InputError: kernels: triton needs a GPU.*TRITON_INTERPRET=1", failed)
