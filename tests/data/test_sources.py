import datasets
import pytest

import engine
from tests.support import tiny
from tests.support.rows import tokens_of

ROWS = [{"question": f"count to {number}", "answer": "one " * number} for number in range(1, 7)]


@pytest.fixture
def clean(tmp_path, tokenizer):
    return tokens_of(tiny.write_jsonl(tmp_path / "clean.jsonl", ROWS), tokenizer)


def test_folders_globs_and_lists(tmp_path, tokenizer, clean):
    (folder := tmp_path / "my [data]" / "b").mkdir(parents=True)
    first, second = tiny.write_jsonl(folder.parent / "a.jsonl", ROWS[:2]), folder / "c.parquet"
    datasets.Dataset.from_list(ROWS[2:]).to_parquet(second.open("wb"))
    for other in ("README.md", "notes.txt", ".a.jsonl", "dataset_info.json"):
        (folder.parent / other).write_text("not rows")
    for source in (folder.parent, [first, second], f"{first},{second}", f"{tmp_path}/my*/**/?.*"):
        assert tokens_of(source, tokenizer) == clean
    assert engine.read_examples(folder.parent, tokenizer)[2].place == f"{second}, row 1"


def test_a_folder_s_test_split_is_not_trained_on(tmp_path, tokenizer, clean):
    (folder := tmp_path / "splits").mkdir()
    tiny.write_jsonl(folder / "train-00001.jsonl", ROWS[:4])
    tiny.write_jsonl(folder / "test.jsonl", ROWS[4:])
    assert (tokens_of(folder, tokenizer), tokens_of(f"{folder}:test", tokenizer)) == (clean[:4], clean[4:])
    tiny.write_jsonl(folder / "more.jsonl", ROWS)
    with pytest.raises(engine.InputError, match="only some of its files are named for a split"):
        tokens_of(folder, tokenizer)


def test_saved_data_sets(tmp_path, tokenizer, clean):
    whole = datasets.Dataset.from_list(ROWS)
    whole.with_format("numpy").save_to_disk(tmp_path / "one", num_shards=2)
    whole.train_test_split(2, shuffle=False).save_to_disk(tmp_path / "two")
    assert tokens_of(tmp_path / "one", tokenizer) == clean
    assert (tokens_of(tmp_path / "two", tokenizer), tokens_of(f"{tmp_path}/two:test", tokenizer)) == (
        clean[:4],
        clean[4:],
    )
    with pytest.raises(engine.InputError, match=r"no split tset. Did you mean 'test'.*train, test"):
        tokens_of(f"{tmp_path}/two:tset", tokenizer)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("data/absent.jsonl", "no such file"),
        ("absent/*.csv", "no file matches"),
        ("/dev/null", "pipe or a device"),
        (f"a:{'b' * 99}/c", "no such file"),
    ],
)
def test_refusals(tokenizer, name, message):
    with pytest.raises(engine.InputError, match=message):
        engine.read_examples(name, tokenizer)
