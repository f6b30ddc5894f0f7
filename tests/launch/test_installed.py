"""The package as pip installs it, with the checkout out of reach. Its dependencies are this environment's."""

import os
import re
import subprocess
import sys

import pytest

from tests.support import tiny
from tests.support.ranks import ROOT


@pytest.mark.slow
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs the repository")
@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_it_trains_on_two_ranks_and_evaluates(base, tmp_path, kind):
    def run(*command, **env):
        done = subprocess.run(
            list(map(str, command)), cwd=tmp_path, env=os.environ | env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    source = f"git+{ROOT.as_uri()}"
    pip = (sys.executable, "-m", "pip")
    options = ("--no-deps", "--no-build-isolation")
    if kind == "wheel":
        run(*pip, "wheel", *options, source)
        (source,) = tmp_path.glob("*.whl")
    run(*pip, "install", *options, "--target", "site", source)
    env = {"PYTHONPATH": str(tmp_path / "site"), "CUDA_VISIBLE_DEVICES": ""}
    assert run(sys.executable, "-c", "import engine; print(engine.__file__)", **env).startswith(str(tmp_path))
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.make_rows())
    lorafleet = tmp_path / "site/bin/lorafleet"
    log = run(lorafleet, "train", "--model", base, "--data", data, "--nproc", 2, **env)
    assert "Ranks 0-1" in log
    assert not {"\r", "\x1b"} & set(log), "without a terminal, progress is plain lines"
    assert {"adapter_model.safetensors", "report.html", "README.md"} <= set(os.listdir(tmp_path / "outputs/run"))
    assert re.search(r"^loss +\d\S* +\d", run(lorafleet, "eval", "outputs/run", "--data", data, **env), re.MULTILINE)
