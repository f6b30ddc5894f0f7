"""A run that is stopped and goes on equals one that never stopped."""

import json
import math
import shutil
import signal
import time
from itertools import islice
from pathlib import Path

import pytest
import torch
import yaml

import engine
from engine.cli import merge
from engine.hardware.profile import GpuProfile
from engine.objectives.sft import Sft
from engine.training.model import Model
from tests.support import reference, tiny
from tests.support.other_gpu import train_as
from tests.support.ranks import run_ranks, run_to_failure
from tests.support.runs import ROWS, adapter_of, checkpoints_in, contents, metrics_of, stop_after

ON_CPU = not torch.cuda.is_available()


def unbroken(config, ranks=1):
    folder = config["output_dir"].with_name("unbroken")
    run_ranks(ranks, engine.train, config | {"output_dir": folder})
    return folder


def assert_same_end(folder, expected, exactly=ON_CPU):
    reference.assert_same(adapter_of(folder), adapter_of(expected), 0 if exactly else 1e-4)
    for line, its_expected in zip(metrics_of(folder), metrics_of(expected), strict=True):
        assert line == (its_expected if exactly else pytest.approx(its_expected, rel=1e-4))


def test_a_chain_of_stops_through_every_mode_and_rank_count(config):
    config |= {"epochs": 3}
    chain = [(1, "ddp", 1), (2, "fsdp", 3), (3, "pipeline", 4), (2, "zero1", 6), (3, "zero2", 7), (3, "zero3", 10)]
    for index, (ranks, mode, step) in enumerate(chain):
        number = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)[index % 3]
        assert f"Stopped by {number.name}" in stop_after(config | {"parallel": mode}, step, ranks, number, index % 2)
    run_ranks(2, engine.train, config | {"parallel": "ddp"})
    assert_same_end(config["output_dir"], unbroken(config), exactly=False)
    assert checkpoints_in(config["output_dir"]) == [3, 10, 12], "the best, and the newest two"


@pytest.mark.parametrize(
    ("ranks", "keys"),
    [(2, {"parallel": "zero2"}), (2, {"parallel": "pipeline", "dtype": "fp16"}), (1, {"optimizer": "sgd"})],
    ids=str,
)
def test_on_the_same_layout_it_is_bit_identical(config, ranks, keys):
    config |= keys
    stop_after(config, 5, ranks)
    run_ranks(ranks, engine.train, config)
    assert_same_end(config["output_dir"], unbroken(config, ranks))


def test_8_bit_optimizer_state_is_restored_exactly(base, tmp_path):
    def start():
        model = engine.load(base, dtype="fp32")
        optimizer = engine.Optimizer(model, optimizer="adamw_8bit")
        (state,) = optimizer._adapters.optimizer.pieces[0].optimizer.state.values()
        return model, optimizer, state

    model, optimizer, state = start()
    for _ in range(3):
        model.forward_backward(tiny.make_rows())
        optimizer.step()
    engine.save_checkpoint(tmp_path, model, optimizer)
    *again, restored = start()
    engine.load_checkpoint(tmp_path, *again)
    assert (state["state1"].dtype, restored["step"]) == (torch.uint8, 3)
    for number in "12":
        assert torch.equal(restored[f"state{number}"], state[f"state{number}"])
        assert torch.allclose(restored[f"absmax{number}"], state[f"absmax{number}"], rtol=1e-6, atol=0)


def test_dpo_keeps_the_starting_model_as_its_reference(base, adapter, tmp_path, monkeypatch):
    pairs = [{"prompt": "say " * n, "chosen": " one two", "rejected": " a word" * n} for n in range(1, 7)]
    config = {"model": base, "init_adapter": adapter, "data": tiny.write_jsonl(tmp_path / "pairs.jsonl", pairs)}
    config |= {"global_batch_size": 2, "lr_scheduler": "constant", "dtype": "fp32", "output_dir": tmp_path / "run"}
    assert engine.train(config | {"max_steps": 2})[0]["loss"] == pytest.approx(math.log(2), rel=1e-7)
    scored = []
    logprobs = Model.logprobs

    def record_and_score(model, batch):
        scored.extend(batch)
        return logprobs(model, batch)

    monkeypatch.setattr(Model, "logprobs", record_and_score)
    engine.train(config | {"max_steps": 6})
    assert len(scored) == 2, "only the pairs that the shorter run never reached"
    assert_same_end(config["output_dir"], unbroken(config | {"max_steps": 6}))


def stop_while_evaluating(config):
    evaluate = Sft.evaluate

    def stop_and_hang(objective, model, held_out):
        if not model.trainable.batches_seen:
            return evaluate(objective, model, held_out)
        signal.raise_signal(signal.SIGTERM)
        time.sleep(600)

    Sft.evaluate = stop_and_hang
    engine.train(config)


def test_an_evaluation_that_was_cut_short_is_repeated(config):
    assert run_to_failure(1, stop_while_evaluating, config)[0] == [75]
    assert "eval_loss" not in metrics_of(config["output_dir"])[2]
    engine.train(config)
    assert_same_end(config["output_dir"], unbroken(config))


def stop_and_catch(config):
    evaluate = Sft.evaluate
    handler = signal.getsignal(signal.SIGINT)

    def interrupt_and_evaluate(objective, model, held_out):
        if model.trainable.batches_seen:
            signal.raise_signal(signal.SIGINT)
            time.sleep(1)
        return evaluate(objective, model, held_out)

    Sft.evaluate = interrupt_and_evaluate
    with pytest.raises(SystemExit) as stopped:
        engine.train(config)
    return stopped.value.code, signal.getsignal(signal.SIGINT) is handler


def test_in_a_program_a_stop_is_an_exit_and_the_handlers_come_back(config):
    assert run_ranks(2, stop_and_catch, config) == [(75, True)] * 2
    assert checkpoints_in(config["output_dir"]) == [3]


def test_a_finished_run_stays_as_it_is_until_it_is_extended(config, monkeypatch):
    config |= {"lr_scheduler": "constant", "eval_steps": 4}
    history = engine.train(config)
    before = contents(config["output_dir"])
    (config["output_dir"] / "adapter_model.safetensors").unlink()  # as if killed between the last two writes
    with monkeypatch.context() as patch:
        patch.setattr("engine.training.loop.train.load_model", lambda *_, **__: pytest.fail("loaded the weights"))
        assert engine.train(config) == history
    assert contents(config["output_dir"]) == before
    engine.train(config | {"epochs": 3})
    assert_same_end(config["output_dir"], unbroken(config | {"epochs": 3}))


def test_a_run_with_added_tokens_needs_only_its_folder_and_the_base(config, tmp_path):
    (tmp_path / "tokens.txt").write_text("<new>\n")
    config |= {"add_tokens": tmp_path / "tokens.txt", "lr_scheduler": "constant", "eval_steps": 4}
    expected = unbroken(config)
    engine.train(config | {"epochs": 1})
    (tmp_path / "tokens.txt").unlink()
    # Everything moves, as to another cluster.
    moved = {
        "model": shutil.copytree(config["model"], tmp_path / "base"),
        "data": config["data"].rename(tmp_path / "d"),
    }
    folder = config["output_dir"].rename(tmp_path / "moved")
    engine.train(yaml.safe_load((folder / "lorafleet.yaml").read_text()) | moved | {"output_dir": folder, "epochs": 2})
    assert_same_end(folder, expected)
    checkpoint = reference.load(moved["model"], folder / "checkpoint-8", vocab=tiny.VOCAB + 1)
    assert (
        reference.loss(checkpoint, ROWS).item()
        == reference.loss(reference.load(moved["model"], folder, vocab=tiny.VOCAB + 1), ROWS).item()
    )
    merge.run([str(folder / "checkpoint-8"), str(tmp_path / "merged")])
    assert json.loads((tmp_path / "merged/config.json").read_text())["vocab_size"] == tiny.VOCAB + 1


def test_dtype_auto_keeps_the_runs_type(config):
    config |= {"dtype": "auto", "kernels": "torch"}
    train_as(GpuProfile.named("gtx1070"), config | {"max_steps": 1})
    train_as(GpuProfile.named("h100"), config | {"max_steps": 2})
    assert json.loads((config["output_dir"] / "checkpoint-2/checkpoint.json").read_text())["dtype"] == "fp16"
    train_as(GpuProfile.named("h100"), config | {"max_steps": 3, "dtype": "bf16"})
    with pytest.raises(engine.InputError, match=r"the run is in bf16.*Set fp16 or fp32"):
        train_as(GpuProfile.named("gtx1070"), config | {"max_steps": 4})


def test_a_checkpoint_of_format_1(tmp_path):
    """Made by the first release, with the metrics and the adapter of the unbroken run. Never make it again."""
    folder = shutil.copytree(Path(__file__).parent / "format-1", tmp_path / "format-1")
    config = yaml.safe_load((folder / "config.yaml").read_text())
    engine.train(config | {key: folder / config[key] for key in ("model", "data", "output_dir")})
    assert checkpoints_in(folder / "run") == [3, 6]
    assert_same_end(folder / "run", folder / "unbroken", exactly=False)


@pytest.mark.parametrize(
    "family",
    [
        *("granite", "smollm3", "olmo3", "ministral3", "gemma4", "qwen3.5", "qwen3.5-with-images"),
        *(
            "mixtral",
            "granite-moe",
            "glm4-moe",
            "gemma4-moe",
            "qwen3.5-moe-with-images",
            "qwen3-moe-nf4",
            "gpt-oss-nf4",
        ),
    ],
)
def test_a_checkpoint_of_format_1_from_the_generic_path_goes_on_in_the_fused_layers(
    family, tmp_path, monkeypatch, said
):
    """Made by the first release, with dropout, so the masks must be the same too. Never make them again."""
    folder = shutil.copytree(Path(__file__).parent / "format-1/once-generic", tmp_path / "once-generic")
    monkeypatch.chdir(folder / family)
    config = yaml.safe_load((folder / "config.yaml").read_text())
    engine.train(config | {"quantize": "nf4"} if family.endswith("nf4") else config)
    assert "Resuming from" in said.text
    assert "generic path" not in said.text
    assert_same_end(folder / family / "run", folder / family / "unbroken", exactly=False)


def custom_loop(base, folder, mode, last_step):
    model = engine.load(base, lora=engine.Lora(r=4, dropout=0.1), add_tokens=["<new>"], dtype="fp32", parallel=mode)
    optimizer = engine.Optimizer(model, 1e-3, lr_scheduler="cosine", total_steps=6)
    extra = engine.load_checkpoint(folder, model, optimizer) or {"losses": []}
    for batch in islice(engine.batches(ROWS, 4, epochs=2), optimizer.steps, last_step):
        extra["losses"].append(model.forward_backward(batch).item())
        optimizer.step()
        engine.save_checkpoint(folder, model, optimizer, extra=extra)
    return extra["losses"]


def test_custom_loops_save_and_load_the_same_way(zoo, tmp_path):
    base = zoo("gpt2")[0]
    run_ranks(2, custom_loop, base, tmp_path / "run", "fsdp", 3)
    losses = custom_loop(base, tmp_path / "run", "ddp", 6)
    assert losses == pytest.approx(custom_loop(base, tmp_path / "unbroken", "ddp", 6), rel=1e-5)
    assert checkpoints_in(tmp_path / "run") == [5, 6]
    reference.assert_same(*(adapter_of(tmp_path / name / "checkpoint-6") for name in ("run", "unbroken")))

    before = contents(tmp_path / "run")
    model = engine.load(base)
    optimizer = engine.Optimizer(model)
    with pytest.raises(engine.InputError, match="lora_r: it was 4, and is now 16"):
        engine.load_checkpoint(tmp_path / "run", model, optimizer)
    with pytest.raises(engine.InputError, match="does not lead up to this step"):
        engine.save_checkpoint(tmp_path / "run", model, optimizer)
    with pytest.raises(engine.InputError, match="extra: "):
        engine.save_checkpoint(tmp_path / "other", model, optimizer, extra={"model": model})
    assert contents(tmp_path / "run") == before
