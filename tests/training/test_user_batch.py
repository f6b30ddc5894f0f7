"""What a custom loop's batch may hold, and that a call which fails or has nothing to do changes nothing."""

import pytest
import torch

import engine
from engine.parallel.ranks import join
from tests.support import reference, tiny
from tests.support.ranks import run_ranks
from tests.support.real_templates import source
from tests.support.rows import answer, read, user

ROWS = tiny.make_rows()


def test_pairs_without_a_loss_function_are_refused(short_base, tmp_path):
    model = engine.load(short_base)
    pairs = read(tmp_path, model.tokenizer, {"prompt": "q", "chosen": "a", "rejected": "b"})
    with pytest.raises(engine.InputError, match=r"row 1: it is a preference pair.*loss_fn"):
        model.forward_backward(pairs)


def test_a_split_conversation_is_one_row(short_base, short_adapter, tmp_path):
    rows = [{"messages": [user("q"), answer("a", why=word), user("q"), answer("b")]} for word in ("one", "two", "six")]
    config = {"model": short_base, "init_adapter": short_adapter, "dtype": "fp32", "chat_template": source("qwen3")}
    config |= {"data": tiny.write_jsonl(tmp_path / "rows.jsonl", rows), "output_dir": tmp_path / "run"}
    history = engine.train(config | {"val_size": 1, "global_batch_size": 1, "shuffle": False, "learning_rate": 0})
    expected = reference.load(short_base, short_adapter)
    first, _, held_out = read(tmp_path, tiny.make_tokenizer(source("qwen3")), *rows)
    assert len(history) == 2
    assert len(first) == 2, "the conversation should be split"
    assert history[0]["loss"] == pytest.approx(reference.loss(expected, first).item(), rel=1e-5)
    assert history[1]["eval_loss"] == pytest.approx(reference.loss(expected, held_out).item(), rel=1e-5)


def go_on_after_a_failure(base, adapter, mode):
    def fails_on_one_row(logprobs, row):
        if row is ROWS[0]:
            raise KeyError("no reward")
        return -logprobs.sum()

    def gradients(fails):
        model = engine.load(
            base, init_adapter=adapter, dtype="fp16", parallel=mode, micro_batch_tokens=8, kernels="torch"
        )
        model.forward_backward(ROWS[1:])
        if fails:
            with pytest.raises(KeyError, match="no reward"):
                model.forward_backward(ROWS, fails_on_one_row)
        model.forward_backward(ROWS[:2])
        return reference.engine_gradients(model)

    reference.assert_same(gradients(fails=True), gradients(fails=False), 1e-6)


@pytest.mark.parametrize(("ranks", "mode"), [(1, "ddp"), (2, "fsdp"), (2, "pipeline")])
def test_a_loss_function_that_raises_leaves_the_gradient_as_it_was(short_base, short_adapter, ranks, mode):
    run_ranks(ranks, go_on_after_a_failure, short_base, short_adapter, mode, timeout=120)


@pytest.mark.parametrize("batch", [[], [engine.Example([5, 6], [-100, -100])]], ids=["no rows", "no targets"])
def test_a_step_without_a_gradient_moves_no_weight(short_base, batch):
    model = engine.load(short_base, add_tokens=["<new>"])
    optimizer = engine.Optimizer(model, weight_decay=0.1)
    model.forward_backward(ROWS)
    optimizer.step()
    before = model.logprobs(ROWS)[-1]
    model.forward_backward(batch)
    assert optimizer.step() == 0
    assert torch.equal(model.logprobs(ROWS)[-1], before)


def pass_other_rows(base):
    with pytest.raises(engine.InputError, match="Ranks 0 and 1 differ in the batch's rows"):
        engine.load(base).forward_backward(ROWS[join().rank :])


def test_ranks_that_pass_different_batches_are_told(short_base):
    run_ranks(2, pass_other_rows, short_base, timeout=120)
