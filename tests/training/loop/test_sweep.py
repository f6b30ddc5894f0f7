"""A sweep on one rank: its runs against the same ones alone, its groups, its folder and its ends."""

import weakref

import pytest
import torch

import engine
from engine.errors import TrainingError
from engine.hardware.profile import GpuProfile
from engine.layers.layer import Layer
from engine.training.loop import train
from engine.training.trainable import TrainableState
from tests.support import reference, tiny
from tests.support.runs import adapter_of, contents
from tests.support.sweeps import assert_same_runs, sweep_config, train_alone

TWO_RATES = {"learning_rate": [0.3, 0.1]}
# Without what the generic path, adapters on the embedding or some objectives refuse.
PLAIN = {"add_tokens": [], "max_steps": 2, "val_size": 0}
REWARD = """
import pickle

def length(completions, **_):
    pickle.dumps(length)  # as a process pool does
    return list(map(len, completions))
"""


@pytest.fixture
def config(base, tmp_path):
    return sweep_config(base, tmp_path, sweep=TWO_RATES, lora_r=4)


@pytest.fixture
def plain_rows(tmp_path):
    return tiny.write_jsonl(tmp_path / "plain.jsonl", tiny.make_rows([1, 3, 9, 27, 4, 6, 2, 8]))


@pytest.fixture
def refuse_loading(monkeypatch):
    return lambda: monkeypatch.setattr(train, "load_model", lambda *_, **__: pytest.fail("loaded the weights"))


def assert_equals_its_runs_alone(config, folder, count):
    histories = engine.train(config)
    assert_same_runs(config["output_dir"], train_alone(config, folder / "alone"), count)
    return histories


def test_each_run_equals_its_own_alone(base, tmp_path, capsys):
    config = sweep_config(base, tmp_path, optimizer="adamw", sweep={"learning_rate": [1e-2, 1e-3], "lora_r": [2, 40]})
    histories = assert_equals_its_runs_alone(config, tmp_path, 4)
    assert list(histories)[:2] == ["learning_rate=0.01,lora_r=2", "learning_rate=0.01,lora_r=40"]
    table = capsys.readouterr().out.splitlines()
    by_score = sorted(histories.values(), key=lambda history: history[-1]["eval_loss"])
    assert [line.split()[3] for line in table[1:5]] == [f"{history[-1]['eval_loss']:.4f}" for history in by_score]


@pytest.mark.parametrize(
    ("name", "sweep", "keys"),
    [
        ("llama", {"lora_target_modules": ["embed_tokens,v_proj,lm_head", "all-linear"], "lora_r": [2, 72]}, {}),
        ("gemma4", {"lora_dropout": [0, 0.2]}, {"train_embeddings": "all", "recompute": "all"}),
        ("qwen3-moe", {"lora_r": [2, 4]}, {"quantize": "int8"}),
        ("gpt2", {"lora_target_modules": ["c_attn", "c_fc"]}, {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unlike_adapters_share_a_fetch(base, zoo, tmp_path, plain_rows, monkeypatch, name, sweep, keys):
    keys = {"lora_r": 4, "learning_rate": 0.3, "offload_weights": "all", "data": plain_rows} | PLAIN | keys
    config = sweep_config(base if name == "llama" else zoo(name)[0], tmp_path, sweep=sweep, **keys)
    together = {1}
    run_forward = Layer.run_forward

    def counting(layer, x, batch, keep):
        together.add(len({member.adapters for member in batch.members}))
        return run_forward(layer, x, batch, keep)

    monkeypatch.setattr(Layer, "run_forward", counting)
    count = 2 ** len(sweep)
    assert_equals_its_runs_alone(config, tmp_path, count)
    assert max(together) == (1 if name == "gpt2" else count)


def test_a_target_that_is_never_called_is_refused_in_any_run(tmp_path, plain_rows):
    model = tiny.write_model(tmp_path / "gpt2", "gpt2", add_cross_attention=True)
    sweep = {"lora_target_modules": ["c_fc", "q_attn"]}
    with pytest.raises(engine.InputError, match=r"never calls \S+q_attn"):
        engine.train(sweep_config(model, tmp_path, sweep=sweep, data=plain_rows, **PLAIN))


@pytest.mark.parametrize("objective", ["dpo", "kto", "grpo"])
def test_each_run_has_its_own_objective(base, tmp_path, objective):
    prompts = [f"Say {'a ' * number}" for number in range(4)]
    keys = {"objective": objective, "lora_dropout": 0, "offload_weights": "all", "global_batch_size": 2} | PLAIN
    if objective == "grpo":
        (tmp_path / "reward.py").write_text(REWARD)
        rows = [{"prompt": prompt} for prompt in prompts]
        keys |= {"reward": f"{tmp_path}/reward.py:length", "num_generations": 3, "max_new_tokens": 4, "grpo_beta": 0.1}
    else:
        rows = [{"prompt": prompt, "chosen": "yes", "rejected": "no no"} for prompt in prompts]
    keys["data"] = tiny.write_jsonl(tmp_path / "own.jsonl", rows)
    config = sweep_config(base, tmp_path, sweep={"seed": [0, 1]}, learning_rate=0.3, lora_r=4, **keys)
    assert_equals_its_runs_alone(config, tmp_path, 2)
    with pytest.raises(engine.InputError, match="lora_dropout is off under"):
        engine.train(sweep_config(base, tmp_path, sweep={"lora_dropout": [0, 0.1]}, **keys))


def test_later_groups_take_the_place_of_earlier_ones_on_the_same_base(config, tmp_path, monkeypatch, said, capsys):
    config = config | {"sweep": {"seed": [0, 1, 2]}, "learning_rate": 0.3}
    alone = train_alone(config, tmp_path / "alone")
    loads = []
    adapters = []
    alive = []
    load_model = train.load_model
    make = TrainableState.__init__

    def remember(state, *arguments):
        make(state, *arguments)
        adapters.append(weakref.ref(state.adapters))
        alive.append(sum(each() is not None for each in adapters))

    monkeypatch.setattr("engine.planner.search._MOST_AT_ONCE", 2)
    monkeypatch.setattr(train, "load_model", lambda *given, **named: loads.append(1) or load_model(*given, **named))
    monkeypatch.setattr(TrainableState, "__init__", remember)
    engine.train(config)
    assert (len(loads), alive) == (1, [1, 2, 1])
    assert "Sweep: 2 of 3 runs at once, in 2 groups." in said.text
    assert_same_runs(config["output_dir"], alone, 3)
    printed = capsys.readouterr().out
    assert "each seed is ranked separately" in printed
    assert [line[0] for line in printed.splitlines()[1:4]] == ["1"] * 3


def test_runs_that_diverge_or_stop_early_leave_the_others_running(config, tmp_path, said, capsys, refuse_loading):
    config |= {"max_steps": 7, "max_grad_norm": 0, "eval_steps": 2, "early_stopping_patience": 2}
    alone = train_alone(config | {"sweep": {"learning_rate": [0.05]}}, tmp_path / "alone")
    config |= {"sweep": {"learning_rate": [1e30, 0, 0.05]}, "offload_weights": "all"}
    histories = engine.train(config)
    assert_same_runs(config["output_dir"], alone, 1)
    assert [len(history) for history in histories.values()] == [4, 6, 7]
    table = capsys.readouterr().out
    for status in ("finished", "stopped early at step 6", "diverged at step 4"):
        assert status in table
    assert "learning_rate=1e+30 diverged, and the sweep continues without it. Step 4: the loss" in said.text
    assert "1 of 3 runs diverged" in said.text
    assert not (config["output_dir"] / "learning_rate=1e+30" / "adapter_model.safetensors").exists()

    refuse_loading()
    engine.train(config)
    assert capsys.readouterr().out == table
    with pytest.raises(TrainingError, match="Every run of the sweep diverged"):
        engine.train(config | {"sweep": {"learning_rate": [1e30]}})


def test_a_grid_is_extended_and_a_run_goes_on_alone(config, tmp_path, said):
    config |= {"lr_scheduler": "constant", "max_steps": 3}
    output = config["output_dir"]
    alone = train_alone(config | {"max_steps": 6}, tmp_path / "alone")
    engine.train(config | {"sweep": {"learning_rate": [0.3]}})
    first = contents(output / "learning_rate=0.3" / "checkpoint-3")

    without_key = {key: value for key, value in config.items() if key != "lora_r"}
    with pytest.raises(
        engine.InputError, match=r"lora_r is not swept, but learning_rate=0.3 has 4 from its checkpoint"
    ):
        engine.train(without_key)
    engine.train(config)
    assert contents(output / "learning_rate=0.3" / "checkpoint-3") == first

    single = {"model": config["model"], "data": config["data"], "max_steps": 6, "dtype": "fp32"}
    engine.train(single | {"output_dir": output / "learning_rate=0.1"})
    engine.train(config | {"max_steps": 6})
    assert_same_runs(output, alone, 2)

    with pytest.raises(engine.InputError, match="holds a sweep"):
        engine.train(single | {"output_dir": output})
    with pytest.raises(engine.InputError, match="holds a single run"):
        engine.train(config | {"output_dir": output / "learning_rate=0.1"})


def test_a_diverged_run_is_retried_once_a_cause_may_be_fixed(config, base, tmp_path, said):
    config |= {"val_size": 0, "max_steps": 4, "max_grad_norm": 0, "sweep": {"learning_rate": [0.05, 1e30]}}
    engine.train(config)
    (tmp_path / "repaired").symlink_to(base)
    for retries, change in enumerate([{"model": tmp_path / "repaired"}, {"dtype": "bf16"}], 1):
        config |= change
        engine.train(config)
        assert said.text.count("1e+30 diverged, and the sweep continues") == 1 + retries
    finished = config["output_dir"] / "learning_rate=0.05"
    assert "| Precision | fp32 |" in (finished / "README.md").read_text()
    assert "dtype: fp32" in (finished / "lorafleet.yaml").read_text()


@pytest.mark.parametrize("keep_best", [False, True])
def test_runs_are_ranked_on_the_current_validation_set(config, tmp_path, capsys, refuse_loading, keep_best):
    old, new = (tiny.write_jsonl(tmp_path / f"{size}.jsonl", tiny.make_rows([size, 40])) for size in (33, 37))
    config |= {"max_steps": 2, "val_size": 0, "keep_best": keep_best, "eval_steps": 2, "eval_data": new}

    def table_of(**changes):
        engine.train(config | changes)
        return capsys.readouterr().out.splitlines()[:4]

    expected = table_of(output_dir=tmp_path / "at-once")
    assert table_of(eval_data=old, sweep={"learning_rate": [0.3]})[1].split()[2] not in " ".join(expected)
    assert table_of() == expected
    refuse_loading()
    assert table_of() == expected


def test_running_out_of_memory_redoes_all_the_steps_of_the_round(config, tmp_path, monkeypatch, said):
    config |= {"max_steps": 2}
    alone = train_alone(config, tmp_path / "alone")
    run_backward = Layer.run_backward
    seen = []

    def fail_once(layer, *arguments):
        if arguments[-1].adapters not in seen:
            seen.append(arguments[-1].adapters)
            if len(seen) == 2:
                raise torch.OutOfMemoryError("CUDA out of memory")
        return run_backward(layer, *arguments)

    monkeypatch.setattr(Layer, "run_backward", fail_once)
    engine.train(config)
    assert said.text.count("ran out of memory") == 1
    assert_same_runs(config["output_dir"], alone, 2)


@pytest.mark.gpu
@pytest.mark.skipif(not GpuProfile.detect(reference.DEVICE).bf16, reason="needs flash attention")
def test_each_adapter_replays_its_own_graphs(base, tmp_path):
    config = sweep_config(base, tmp_path, dtype="bf16", max_steps=8, val_size=0)
    graphs = train.run(train.as_config(config)).model.decoder.graphs
    assert len({shape.adapters for shape in graphs.recordings}) == 4
    assert graphs.replays >= 4 * 7, "only each adapter's first pass, which compiles, is not replayed"
    alone = train_alone(config, tmp_path / "alone")
    for run in alone.iterdir():
        reference.assert_same(adapter_of(config["output_dir"] / run.name), adapter_of(run), 0.1)
