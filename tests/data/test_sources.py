import gzip
import re
import shutil

import datasets
import pytest

import engine
from engine.data.reading import files
from tests.support import tiny
from tests.support.rows import tokens_of

ROWS = [{"question": f"count to {number}", "answer": "one " * number} for number in range(1, 7)]


@pytest.fixture
def clean(tmp_path, tokenizer):
    return tokens_of(tiny.write_jsonl(tmp_path / "clean.jsonl", ROWS), tokenizer)


def test_folders_globs_and_lists(tmp_path, tokenizer, clean):
    folder = tmp_path / "my [data]" / "b"
    folder.mkdir(parents=True)
    first = tiny.write_jsonl(folder.parent / "a.jsonl", ROWS[:2])
    second = folder / "c.parquet"
    datasets.Dataset.from_list(ROWS[2:]).to_parquet(second.open("wb"))
    for other in ("README.md", "notes.txt", ".a.jsonl", "dataset_info.json"):
        (folder.parent / other).write_text("not rows")
    for source in (folder.parent, [first, second], f"{first},{second}", f"{tmp_path}/my*/**/?.*"):
        assert tokens_of(source, tokenizer) == clean
    assert engine.read_examples(folder.parent, tokenizer)[2].place == f"{second}, row 1"


def test_the_test_split_of_a_folder_is_not_trained_on(tmp_path, tokenizer, clean):
    folder = tmp_path / "splits"
    folder.mkdir()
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
    assert tokens_of(tmp_path / "two", tokenizer) == clean[:4]
    assert tokens_of(f"{tmp_path}/two:test", tokenizer) == clean[4:]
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
def test_a_name_that_gives_no_readable_file_is_refused(tokenizer, name, message):
    with pytest.raises(engine.InputError, match=message):
        engine.read_examples(name, tokenizer)


def folder_of(tmp_path, names):
    """A folder with these files, in which file i holds ROWS[i]."""
    for number, name in enumerate(names):
        (tmp_path / "rows" / name).parent.mkdir(parents=True, exist_ok=True)
        tiny.write_jsonl(tmp_path / "rows" / name, ROWS[number : number + 1])
    return tmp_path / "rows"


@pytest.mark.parametrize(
    ("used", "left_out"),
    [
        (["train.jsonl", "training_extra.jsonl"], ["testset.jsonl"]),
        (["training_data/train.jsonl"], ["training_data/test.jsonl"]),
        (["a.jsonl"], ["b.jsonl.zst", "c.xlsx"]),
        (["myTrainSet.json"], ["dev/part.jsonl"]),
        (["train.jsonl"], ["held_out.jsonl", "testsplit.jsonl"]),
        (["training_data/train-00000-of-00001.jsonl"], ["training_data/test-00000-of-00001.jsonl"]),
    ],
)
def test_each_file_of_a_folder_is_used_or_logged_as_left_out(tmp_path, tokenizer, clean, said, used, left_out):
    folder = folder_of(tmp_path, used + left_out)
    assert tokens_of(folder, tokenizer) == clean[: len(used)]
    assert f"Read {len(used)} rows from {', '.join(str(folder / name) for name in used)}." in said.text
    assert all(re.search(f"left out, as .*{name}", said.text) for name in left_out)


@pytest.mark.parametrize("name", ["train/unit_tests.jsonl", "test/train_questions.jsonl", "train_test.jsonl"])
def test_a_file_that_is_named_for_two_splits_is_refused(tmp_path, tokenizer, name):
    with pytest.raises(engine.InputError, match="named for both test and train"):
        tokens_of(folder_of(tmp_path, [name]), tokenizer)


def test_rows_that_are_named_twice_are_pointed_out(tmp_path, tokenizer, clean, said):
    folder = folder_of(tmp_path, ["a.jsonl"])
    assert tokens_of([folder, folder / "a.jsonl"], tokenizer) == clean[:1] * 2
    assert "so they count twice" in said.text


def test_no_file_is_read_twice(tmp_path, tokenizer, clean, said):
    folder = folder_of(tmp_path, ["a.jsonl", "v2/b.jsonl"])
    (folder / "latest").symlink_to("v2")
    (folder / "a.jsonl.gz").write_bytes(gzip.compress((folder / "a.jsonl").read_bytes()))
    assert tokens_of(folder, tokenizer) == clean[:2]
    assert all(re.search(f"left out, as .*{name}", said.text) for name in ("latest", "a.jsonl.gz"))
    (folder / "a.jsonl.gz").write_bytes(gzip.compress(b'{"text": "other"}'))
    with pytest.raises(engine.InputError, match=r"differs from a\.jsonl beside it"):
        tokens_of(folder, tokenizer)


@pytest.mark.parametrize("kind", ["folder", "saved", "copy", "other format"])
def test_the_training_rows_are_refused_as_held_out_rows(base, tmp_path, kind):
    data = folder_of(tmp_path, ["train.jsonl"])
    held_out = data
    if kind == "saved":
        data = tmp_path / "saved"
        datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)).save_to_disk(data)
        held_out = data
    if kind == "copy":
        held_out = shutil.copy(data / "train.jsonl", tmp_path / "test.jsonl")
    if kind == "other format":
        held_out = tmp_path / "test.parquet"
        datasets.Dataset.from_list(ROWS[:1]).to_parquet(held_out)
    with pytest.raises(engine.InputError, match=r"eval_data: .* is also trained on"):
        engine.train({"model": base, "data": data, "eval_data": held_out, "output_dir": tmp_path / "outputs/run"})
    assert not (tmp_path / "outputs").exists()


def test_data_sets_in_memory_are_cached_by_their_content(tmp_path, tokenizer, clean, monkeypatch):
    monkeypatch.setattr(datasets.config, "IN_MEMORY_MAX_SIZE", 1 << 30)
    for at in (0, 1):
        datasets.Dataset.from_list(ROWS[at : at + 1]).save_to_disk(tmp_path / str(at))
        assert tokens_of(tmp_path / str(at), tokenizer, cache_dir=tmp_path) == clean[at : at + 1]


def test_a_file_that_is_rewritten_while_it_is_read_leaves_nothing_in_the_cache(tmp_path, tokenizer, clean, monkeypatch):
    path = tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS[:1])
    read_file = files.read_file
    with monkeypatch.context() as patch:
        patch.setattr(files, "read_file", lambda *args: tiny.write_jsonl(path, ROWS[1:]) and read_file(*args))
        with pytest.raises(engine.InputError, match="changed while it was read"):
            tokens_of(path, tokenizer, cache_dir=tmp_path)
    assert tokens_of(tiny.write_jsonl(path, ROWS[:1]), tokenizer, cache_dir=tmp_path) == clean[:1]
