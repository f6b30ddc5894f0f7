"""`lorafleet publish`, against a Hub on loopback."""

import json
import shutil

import huggingface_hub
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import engine
from engine.cli import merge
from engine.cli import publish as command
from engine.errors import InputError
from tests.support import hub as mock
from tests.support import reference, tiny

IDS = torch.tensor(tiny.make_rows([12])[0].input_ids[None]).long()
FILES = {
    "README.md",
    "adapter_config.json",
    "adapter_model.safetensors",
    "chat_template.jinja",
    "tokenizer.json",
    "tokenizer_config.json",
}


@pytest.fixture
def hub(base, tmp_path, monkeypatch):
    """It has the base as maker/base."""
    with mock.connected(tmp_path, monkeypatch) as server:
        server.repositories["maker/base"] = mock.Repository.of(base)
        yield server


@pytest.fixture(scope="module")
def run(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    (folder / "tickets.csv").write_text("subject,label\nmy secret row,one\nanother,two\n")
    settings = {"system_prompt": "Be brief.", "prompt_format": "Classify: {subject}", "answer_format": "{label}"}
    settings |= {"learning_rate": 1e-2, "epochs": 3, "dtype": "fp32"}
    engine.train({"model": base, "data": folder / "tickets.csv", "output_dir": folder / "run", **settings})
    (folder / "run/notes.txt").write_text("my secret notes")
    return folder / "run"


def publish(folder, *flags):
    command.run([str(folder), "me/tickets", "--model", "maker/base", *flags])


def assert_nothing_local(hub, tmp_path):
    for content in [*hub.repositories["me/tickets"].files.values(), *hub.received]:
        assert str(tmp_path.parent).encode() not in content
        assert b"secret" not in content


def test_it_uploads_the_adapter_privately_and_nothing_else(hub, run, base, tmp_path):
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    publish(run)
    repository = hub.repositories["me/tickets"]
    assert (repository.private, repository.commits, set(repository.files)) == (True, 1, FILES)
    assert_nothing_local(hub, tmp_path)
    assert before == {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    card = repository.files["README.md"].decode()
    for part in ("base_model: maker/base", "| Data | tickets.csv |", "| Prompts | Classify: {subject} |"):
        assert part in card

    expected = reference.load(base, run)(IDS).logits
    names = {}
    exec(card.partition("```python")[2].partition("```")[0], names)
    assert isinstance(names["model"], peft.PeftModel)
    assert torch.allclose(names["model"](IDS).logits, expected, atol=1e-4)
    assert "Be brief." in names["tokenizer"].apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)

    merge.run([huggingface_hub.snapshot_download("me/tickets"), str(tmp_path / "merged")])
    assert torch.allclose(tiny.load_model(tmp_path / "merged")(IDS).logits, expected, atol=1e-4)


def test_paths_that_other_programs_have_saved_are_left_out(hub, base, adapter, tmp_path):
    folder = shutil.copytree(adapter, tmp_path / "adapter")
    assert str(base) in (folder / "README.md").read_text()
    weights = folder / "adapter_model.safetensors"
    save_file(load_file(weights), weights, metadata={"data": str(tmp_path / "rows.jsonl")})
    tiny.make_tokenizer().save_pretrained(folder)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    paths = dict.fromkeys(["name_or_path", "vocab_path", "cache_dir", "came_from"], str(base))
    (folder / "tokenizer_config.json").write_text(json.dumps(config | paths))
    publish(folder)
    assert_nothing_local(hub, tmp_path)
    assert b"base_model: maker/base" in hub.repositories["me/tickets"].files["README.md"]


def test_the_users_own_card_is_uploaded_unless_it_has_a_path(hub, run, tmp_path):
    folder = shutil.copytree(run, tmp_path / "run")
    card = "---\nlicense: mit\n---\nSee https://example.org/usr/bin, and/or /v1/chat.\n"
    (folder / "README.md").write_text(f"{card}Trained on `{tmp_path}/rows.csv`.")
    with pytest.raises(InputError, match=r"README\.md, line 5: it contains a local path"):
        publish(folder)
    assert "me/tickets" not in hub.repositories
    (folder / "README.md").write_text(card)
    publish(folder)
    assert hub.repositories["me/tickets"].files["README.md"] == card.encode()
    (folder / "README.md").write_text("# My secret project")
    publish(folder)
    assert_nothing_local(hub, tmp_path)


def test_it_asks_for_the_name_of_a_base_that_was_a_folder(hub, run, base):
    for flags in ([], ["--model", str(base)]):
        with pytest.raises(InputError, match="--model OWNER/NAME"):
            command.run([str(run), "me/tickets", *flags])
    with pytest.raises(InputError, match="no such model on the Hub"):
        command.run([str(run), "me/tickets", "--model", "maker/misspelt"])
    assert hub.received == []


@pytest.mark.parametrize(
    ("existing", "flags", "message"),
    [
        (mock.Repository(private=False), [], "is public. Pass --public"),
        (mock.Repository(private=True), ["--public"], "is private"),
        (mock.Repository(private=True, files={"config.json": b"{}"}), [], "holds a model"),
    ],
)
def test_a_repository_that_exists_is_not_surprised(hub, run, existing, flags, message):
    hub.repositories["me/tickets"] = existing
    with pytest.raises(InputError, match=message):
        publish(run, *flags)
    assert existing.commits == 0
    assert not any(b"Classify" in body or b"adapter" in body for body in hub.received)


def test_a_public_adapter_replaces_an_earlier_ones_files(hub, run):
    publish(run, "--public")
    repository = hub.repositories["me/tickets"]
    assert not repository.private
    repository.files |= {"added_tokens.json": b"{}", "LICENSE": b"mine"}
    publish(run, "--public")
    assert set(repository.files) == FILES | {"LICENSE"}


def test_a_bad_name_or_token(hub, run, monkeypatch):
    with pytest.raises(InputError, match="Write OWNER/NAME"):
        command.run([str(run), "tickets"])
    monkeypatch.setenv("HF_TOKEN", "hf_anotherMadeUpOne")
    with pytest.raises(InputError, match=r"Invalid credentials.*hf auth login"):
        publish(run)
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(InputError, match="not logged in"):
        publish(run)
    assert "me/tickets" not in hub.repositories
