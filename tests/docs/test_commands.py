"""Each page's code blocks run as written, in order, in an empty folder, with tiny models under the real ones' names.

A `console` block must also print what the page shows. A block that starts with a file's name as a comment is that file.
"""

import contextlib
import io
import logging
import re
import shlex
import shutil
from pathlib import Path
from subprocess import DEVNULL
from types import SimpleNamespace

import pytest
import torch

from engine.cli.main import main
from engine.export.gguf import llama_cpp
from tests.support import convertible, hub, tiny
from tests.support.jobs import config_only
from tests.support.manual import PAGES, blocks_of
from tests.support.ranks import ROOT
from tests.support.servers import HAS_CONVERTER
from tests.support.zoo import FUSED

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MIXTURES = {"Qwen/Qwen3-30B-A3B": "qwen3-moe", "ibm-granite/granite-3.1-1b-a400m-instruct": "granite-moe"}
# `plan` needs only config.json, so these have their real shapes.
PLANNED = {
    "huggyllama/llama-7b": "llama-7b",
    "meta-llama/Meta-Llama-3-8B": "llama-3-8b",
    "meta-llama/Meta-Llama-3-70B": "llama-3-70b",
}
# These install software, start a server or a launcher, or run for minutes. Other tests cover the launchers and servers.
NOT_RUN = (
    *("make ", "pip ", "source ", "hf ", "ollama ", "llama-server ", "vllm ", "launch/", "torchrun "),
    *("python -m benchmarks.", "lorafleet doctor --benchmark"),
)
# The page whose `train` command another page's examples build on.
STARTS_FROM = {"docs/shipping.md": "README.md"}


def commands_of(text):
    lines = text.replace("\\\n", " ").splitlines()
    return [line for line in lines if line.strip() and not line.startswith(NOT_RUN)]


def steps_of(page):
    for language, text in blocks_of(page):
        assert language in ("sh", "bash", "console", "python", "yaml", "json", "text", ""), page
        if re.match(r"# \S+\.(py|yaml)\n", text):
            yield "file", text
        elif language in ("sh", "bash"):
            yield from (("sh", command) for command in commands_of(text))
        elif language in ("console", "python"):
            yield language, text


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name in (SMOLLM, *MIXTURES, *PLANNED):
        (folder / name).parent.mkdir(exist_ok=True)
    convertible.write_model(folder / SMOLLM, "LlamaTokenizer", num_hidden_layers=1)
    for name, family in MIXTURES.items():
        tiny.write_model(folder / name, **FUSED[family])
    for name, shape in PLANNED.items():
        shutil.copytree(config_only(shape), folder / name)
    return folder


@pytest.fixture
def local_hub(models, tmp_path, monkeypatch):
    """The working directory looks like a checkout, and the Hub is a local server that has the models."""
    with hub.connected(tmp_path, monkeypatch) as server:
        for model in models.glob("*/*"):
            server.repositories[model.relative_to(models).as_posix()] = hub.Repository.of(model)
        for name in ("examples", "configs"):
            (tmp_path / name).symlink_to(ROOT / name)
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("PYTHONSAFEPATH", "1")  # `--nproc` sets it, and it must not outlast the test
        monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))  # for the chat
        monkeypatch.setattr(llama_cpp, "subprocess", SimpleNamespace(run=convertible.run_in_fork, DEVNULL=DEVNULL))
        logger = logging.getLogger("engine")
        for attribute in ("handlers", "propagate", "level"):
            monkeypatch.setattr(logger, attribute, getattr(logger, attribute))
        yield server


def run(command):
    """Returns the exit code."""
    program, *words = shlex.split(command, comments=True)
    assert program == "lorafleet", f"add {program} to NOT_RUN if no test can run it"
    if words[0] == "export" and not HAS_CONVERTER:
        return 0
    with contextlib.ExitStack() as stack:
        if ">" in words:
            *words, _, file = words
            stack.enter_context(contextlib.redirect_stdout(stack.enter_context(open(file, "w"))))
        try:
            main(words)
        except SystemExit as end:
            return end.code
    return 0


@pytest.mark.skipif(torch.cuda.is_available(), reason="a rank would start for each GPU, without the local Hub")
@pytest.mark.parametrize("page", [page for page in PAGES if any(steps_of(page))])
def test_the_page_runs(page, models, local_hub, capsys):
    if any("--nproc" in text for _, text in steps_of(page)):
        # Other processes do not know the local Hub, so they find the model as a folder of that name.
        shutil.copytree(models / SMOLLM, SMOLLM)
    if page in STARTS_FROM:
        assert run(next(text for _, text in steps_of(STARTS_FROM[page]) if text.startswith("lorafleet train"))) == 0
    variables = {}
    for kind, text in steps_of(page):
        capsys.readouterr()
        first_line, _, rest = text.partition("\n")
        if kind == "file":
            Path(first_line.removeprefix("# ")).write_text(text)
        elif kind == "python":
            exec(compile(text, page, "exec"), variables)
        elif kind == "sh":
            assert run(text) == 0, f"{text}\n{capsys.readouterr().err}"
        else:
            run(first_line.removeprefix("$ "))
            printed = "".join(capsys.readouterr())
            assert printed.split() == rest.split(), f"{first_line}\nnow prints:\n{printed}"
