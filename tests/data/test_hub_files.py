"""Files within a data set, against a Hub on loopback."""

import datasets
import pytest

import engine
from tests.support import hub as mock

FILES = ["a.jsonl", "data/train.jsonl", "data/test.jsonl", "data/more/train.jsonl"]


def repository(mark=""):
    return mock.Repository(False, {name: f'{{"text": "{mark}{name}"}}\n'.encode() for name in FILES})


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with mock.connected(tmp_path, monkeypatch) as server:
        server.repositories["org/rows"] = repository()
        server.repositories["org/rows"].branches["refs/pr/2"] = repository("new ")
        yield server


@pytest.mark.parametrize(
    ("path", "texts", "downloads"),
    [
        ("/a.jsonl", ["a.jsonl"], 1),
        ("@refs/pr/2/a.jsonl", ["new a.jsonl"], 1),
        ("/data", ["data/more/train.jsonl", "data/train.jsonl"], 3),
        ("/data/*.jsonl", ["data/test.jsonl", "data/train.jsonl"], 3),
        ("/data/**/train.jsonl", ["data/more/train.jsonl", "data/train.jsonl"], 2),
    ],
)
def test_a_file_a_folder_or_a_glob(tmp_path, tokenizer, path, texts, downloads):
    rows = engine.read_examples(f"hf://datasets/org/rows{path}", tokenizer)
    assert [tokenizer.decode(row.input_ids, skip_special_tokens=True) for row in rows] == texts
    assert len(list((tmp_path / "cache").rglob("*.jsonl"))) == downloads


def test_a_whole_data_set_at_a_revision(tokenizer, monkeypatch):
    asked = []

    def load_dataset(*arguments, **options):
        asked.append((arguments, options))
        return datasets.Dataset.from_list([{"text": "a"}])

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    engine.read_examples("org/rows@refs/pr/2:en:train[:5]", tokenizer)
    assert asked == [(("org/rows", "en"), {"split": "train[:5]", "revision": "refs/pr/2"})]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("datasets/org/rows/b.jsonl", "no file matches"),
        ("datasets/org/absent/a.jsonl", "it cannot be downloaded"),
        ("datasets/org/rows/../a.jsonl", "names no files on the Hub"),
        ("org/rows/a.jsonl", "Write hf://datasets/OWNER/NAME"),
    ],
)
def test_refusals(tokenizer, name, message):
    with pytest.raises(engine.InputError, match=message):
        engine.read_examples(f"hf://{name}", tokenizer)
