import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

import engine
from engine.data import cache
from engine.data.tokenizing import prepare
from engine.data.tokenizing.workers import parallel_map
from tests.support import tiny
from tests.support.rows import tokens_of

ROWS = [{"question": "say one", "answer": "one"}, {"question": "say two", "answer": ""}, {"text": "one two three " * 9}]


@pytest.fixture
def builds(monkeypatch):
    calls = []
    write = cache.write_token_file
    monkeypatch.setattr(cache, "write_token_file", lambda *arguments: calls.append(write(*arguments)))
    return calls


@pytest.fixture
def data(tmp_path):
    return tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS)


def test_tokens_are_made_once_with_the_same_counts_and_template(tmp_path, data, builds, said):
    def read(_):
        tokenizer = tiny.make_tokenizer(None)
        return tokens_of(data, tokenizer, cache_dir=tmp_path / "cache"), tokenizer.chat_template

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(read, range(4)))
    assert len(builds) == len(os.listdir(tmp_path / "cache")) == 1
    assert results == [results[0]] * 4
    assert said.text.count("1 had an empty output") == said.text.count("has no chat template") == 4


@pytest.mark.parametrize("change", ["data", "tokenizer", "end token", "template", "length", "labels", "columns"])
def test_a_change_makes_new_tokens(tmp_path, data, tokenizer, change):
    before = tokens_of(data, tokenizer, cache_dir=tmp_path / "cache")
    times = data.stat()
    settings = {
        "template": {"chat_template": "alpaca"},
        "length": {"max_length": 20},
        "labels": {"train_on_inputs": True},
        "columns": {"columns": {"text": "question"}},
    }.get(change, {})
    if change == "data":
        data.write_text(data.read_text().replace("one", "ten"))
        os.utime(data, ns=(times.st_atime_ns, times.st_mtime_ns))
    elif change == "tokenizer":
        tokenizer.add_tokens(["say one"])
    elif change == "end token":
        tokenizer.eos_token = "<|im_end|>"
    after = tokens_of(data, tokenizer, cache_dir=tmp_path / "cache", **settings)
    assert before != after == tokens_of(data, tokenizer, cache_dir=tmp_path / "empty", **settings)


def test_a_change_of_the_code_in_a_subfolder_makes_new_tokens(tmp_path, data, tokenizer, builds, monkeypatch):
    source_file = tmp_path / "package" / "tokenizing" / "shapes.py"
    source_file.parent.mkdir(parents=True)
    monkeypatch.setattr(cache, "__file__", str(tmp_path / "package" / "cache.py"))
    for code in ("old", "old", "new"):
        source_file.write_text(code)
        tokens_of(data, tokenizer, cache_dir=tmp_path / "cache")
    assert len(builds) == 2


def test_a_damaged_cache_is_never_trained_on(tmp_path, data, tokenizer):
    clean = tokens_of(data, tokenizer, cache_dir=tmp_path / "cache")
    (path,) = (tmp_path / "cache").iterdir()
    whole = path.read_bytes()
    for damaged in (b"", b"abc", whole[:-1], whole[:-50] + b"?" + whole[-49:]):
        path.write_bytes(damaged)
        assert tokens_of(data, tokenizer, cache_dir=tmp_path / "cache") == clean
    path.write_bytes(b"?" + whole[1:])
    with pytest.raises(engine.InputError, match="the cached tokens are damaged"):
        tokens_of(data, tokenizer, cache_dir=tmp_path / "cache")


def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path, data, tokenizer, said):
    assert tokens_of(data, tokenizer, cache_dir=data / "inside a file") == tokens_of(data, tokenizer)
    assert "The tokens cannot be cached" in said.text


def test_only_long_unused_tokens_are_removed(tmp_path, data, tokenizer):
    old, recent, foreign = (tmp_path / f"tokens-{name}.bin" for name in ("a" * 32, "b" * 32, "mine"))
    for path in (old, recent, foreign):
        path.touch()
        os.utime(path, None if path == recent else (0, 0))
    tokens_of(data, tokenizer, cache_dir=tmp_path)
    assert [path.exists() for path in (old, recent, foreign)] == [False, True, True]


def test_the_caller_may_change_and_pickle_examples_without_touching_the_cache(data, tokenizer):
    first, second = engine.read_examples(data, tokenizer)
    first.labels[:] = -100
    second.labels = second.labels[:0]
    assert (first.target_count, len(second.input_ids) > 0, len(second.labels)) == (0, True, 0)
    assert pickle.loads(pickle.dumps(first)).input_ids.tolist() == first.input_ids.tolist()
    assert engine.read_examples(data, tokenizer)[0].target_count > 0


def test_workers_give_the_same_tokens_counts_and_errors(tmp_path, tokenizer, monkeypatch, said):
    rows = [{"question": str(number), "answer": "one " * (number % 9)} for number in range(60)]
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    alone = tokens_of(data, tokenizer, max_length=24, cache_dir=tmp_path / "alone")
    monkeypatch.setattr(prepare, "_BATCH_ROWS", 4)
    assert tokens_of(data, tokenizer, max_length=24, cache_dir=tmp_path / "workers") == alone
    assert len(said.messages) == 4
    assert said.messages[:2] == said.messages[2:]
    with pytest.raises(engine.InputError, match="row 61: text is a list"):
        tokens_of(tiny.write_jsonl(data, [*rows, {"text": [1]}]), tokenizer)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_the_work_is_spread_over_processes():
    assert set(parallel_map(lambda _: os.getpid(), iter(range(9)))) > {os.getpid()}
