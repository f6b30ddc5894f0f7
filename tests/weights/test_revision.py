"""A model's `revision`, against a Hub on loopback whose branch differs in config, tokenizer and weights."""

import json

import peft
import pytest
import torch

import engine
from engine.cli import generate, merge, publish
from engine.config.result_settings import EvalSettings
from engine.export.evaluate import evaluate
from tests.support import hub as mock
from tests.support import tiny

BRANCH = "refs/pr/1"


@pytest.fixture
def branch(tmp_path):
    folder = tiny.write_model(tmp_path / "branch", num_hidden_layers=2)
    tiny.make_tokenizer("{# of the branch #}" + tiny.CHATML).save_pretrained(folder)
    return folder


@pytest.fixture
def hub(base, branch, tmp_path, monkeypatch):
    with mock.connected(tmp_path, monkeypatch) as server:
        server.repositories["maker/base"] = mock.Repository.of(base)
        server.repositories["maker/base"].branches[BRANCH] = mock.Repository.of(branch)
        yield server


def recorded(folder):
    return json.loads((folder / "adapter_config.json").read_text()).get("revision")


def test_the_run_and_all_that_follows_from_it_use_the_revision(hub, branch, tmp_path):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.make_rows([2, 3]))
    run = tmp_path / "run"
    config = {"model": "maker/base", "data": data, "output_dir": run, "learning_rate": 1e-2, "lr_scheduler": "constant"}
    engine.train(config | {"revision": BRANCH, "max_steps": 1})
    history = engine.train(config | {"max_steps": 2})
    from_folder = engine.train(config | {"model": branch, "max_steps": 2, "output_dir": tmp_path / "from-folder"})
    assert [line["loss"] for line in history] == [line["loss"] for line in from_folder]
    assert recorded(run) == BRANCH
    assert "of the branch" in (run / "chat_template.jinja").read_text()

    scores = evaluate(str(run), EvalSettings(data=data, max_new_tokens=1))
    assert scores["base"]["loss"] == pytest.approx(history[0]["loss"], rel=1e-5)

    merge.run([str(run), str(tmp_path / "merged")])
    ids = torch.arange(9)[None]
    by_peft = peft.AutoPeftModelForCausalLM.from_pretrained(run)
    torch.testing.assert_close(tiny.load_model(tmp_path / "merged")(ids).logits, by_peft(ids).logits)

    publish.run([str(run), "me/adapter"])
    assert json.loads(hub.repositories["me/adapter"].files["adapter_config.json"])["revision"] == BRANCH

    engine.load("maker/base", init_adapter=run).save_adapter(tmp_path / "again")
    assert recorded(tmp_path / "again") == BRANCH
    engine.load(branch, init_adapter=run).save_adapter(tmp_path / "on-folder")
    assert recorded(tmp_path / "on-folder") is None

    with pytest.raises(engine.InputError, match=r"config\.json differs"):
        engine.train(config | {"revision": "main", "max_steps": 3})


def test_generate_takes_a_revision_and_prompts_from_the_hub(hub, branch, capsys):
    hub.repositories["org/rows"] = mock.Repository(False, {"prompts.txt": b"one\ntwo\n"})

    def answers(*model):
        generate.run([*model, "--data", "hf://datasets/org/rows/prompts.txt", "--max_new_tokens", "3"])
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    of_branch = answers("maker/base", "--revision", BRANCH)
    assert [line["prompt"] for line in of_branch] == ["one", "two"]
    assert of_branch == answers(str(branch))


@pytest.mark.parametrize(
    ("revision", "message"), [("v2", "has no branch, tag or commit v2"), ("../x", "revision: got")]
)
def test_a_revision_that_is_not_there(hub, revision, message):
    with pytest.raises(engine.InputError, match=message):
        engine.load("maker/base", revision=revision)
