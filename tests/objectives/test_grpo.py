"""GRPO against TRL's trainer, across layouts and stops, and with rewards that fail."""

import json
import os
import shutil
import signal
import time

import numpy as np
import pytest

import engine
from engine.objectives.advantages import group_advantages
from engine.training.model import Model
from engine.training.starting_weights import StartingWeights
from tests.support import reference, runs, tiny
from tests.support.layouts import changes
from tests.support.ranks import run_ranks, run_to_failure
from tests.support.user_files import rewards

# Long enough for a prompt's answers to share it.
QUESTIONS = ["what is the capital of France? " * 2, "say hello, " * 6, "think first and then reply", "the same"]
LIMITS = [160, 100, 200, None]
ROWS = [
    {"prompt": [{"role": "user", "content": question}], "limit": limit}
    for question, limit in zip(QUESTIONS, LIMITS, strict=True)
]
# With so many stop tokens, a random model's answers have all lengths.
STOP_IDS = [1, *range(290, 320)]
RATE = 0.1
ANSWERS = 4
NEW_TOKENS = 9
TIMINGS = {"tokens_per_second", "peak_memory_gib"}


def reward(name):
    return f"{rewards.__file__}:{name}"


@pytest.fixture(scope="module")
def config(base, adapter, tmp_path_factory):
    folder = tmp_path_factory.mktemp("grpo")
    model = shutil.copytree(base, folder / "base")
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": STOP_IDS}))
    return {
        "model": model,
        "init_adapter": adapter,
        "data": tiny.write_jsonl(folder / "prompts.jsonl", ROWS),
        "reward": [reward("low_ids"), reward("short")],
        "reward_weights": [1, 0.5],
        "global_batch_size": 2,
        "num_generations": ANSWERS,
        "max_new_tokens": NEW_TOKENS,
        "shuffle": False,
        "dtype": "fp32",
        "optimizer": "sgd",
        "learning_rate": RATE,
        "lr_scheduler": "constant",
        "max_grad_norm": 0,
    }


def update(config, folder):
    return changes(runs.adapter_of(folder), runs.adapter_of(config["init_adapter"]))


def assert_same_lines(lines, expected):
    for line, expected_line in zip(lines, expected, strict=True):
        assert line.keys() - TIMINGS == expected_line.keys() - TIMINGS
        for key in line.keys() - TIMINGS:
            assert line[key] == pytest.approx(expected_line[key], rel=1e-4, abs=1e-6, nan_ok=True), key


def train_with_trl(config, keys, samples, tokenizer, folder):
    """TRL's own training loop, with our samples in the place of its own. Returns its log and its update."""
    import datasets
    import trl

    class Replaying(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *others):
            prompts, completions = samples.pop(0)
            assert prompt_ids == [prompt for prompt in prompts for _ in range(ANSWERS)]
            return [answer.token_ids for answers in completions for answer in answers], None, None

    names = {"grpo_loss": "loss_type", "grpo_beta": "beta", "grpo_epsilon": "epsilon"}
    names["grpo_epsilon_high"] = "epsilon_high"
    settings = trl.GRPOConfig(
        folder,
        **{names.get(key, key): value for key, value in keys.items()},
        num_generations=ANSWERS,
        max_completion_length=NEW_TOKENS,
        per_device_train_batch_size=2 * ANSWERS,
        reward_weights=config["reward_weights"],
        shuffle_dataset=False,
        num_train_epochs=1,
        optim="sgd",
        learning_rate=RATE,
        lr_scheduler_type="constant",
        max_grad_norm=1e9,
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to=[],
        save_strategy="no",
    )
    model = reference.load(config["model"], config["init_adapter"])
    start = {name: parameter.detach().clone() for name, parameter in reference.parameters(model).items()}
    data = datasets.Dataset.from_list(ROWS)
    trainer = Replaying(model, [rewards.low_ids, rewards.short], settings, data, processing_class=tokenizer)
    trainer.train()
    trained = {name: parameter for name, parameter in reference.parameters(model).items() if name in start}
    return trainer.state.log_history[:-1], changes(trained, start)


CLIPPING = {"num_iterations": 2, "grpo_epsilon": 0.03}
VARIANTS = {
    "defaults": {},
    "dapo": CLIPPING | {"grpo_epsilon_high": 0.06, "mask_truncated_completions": True, "temperature": 0.7},
    "grpo": CLIPPING | {"grpo_loss": "grpo", "grpo_beta": 0.5, "scale_rewards": "batch", "top_p": 0.9},
    "dr_grpo": CLIPPING | {"grpo_loss": "dr_grpo", "scale_rewards": "none", "mask_truncated_completions": True},
    "sequence": CLIPPING | {"importance_sampling_level": "sequence", "grpo_beta": 0.5, "grpo_epsilon": 0.2},
    "sequence-on-policy": {"importance_sampling_level": "sequence", "grpo_loss": "grpo", "grpo_beta": 0.5},
}
TRL_NAMES = {
    "answer_tokens": "completions/mean_length",
    "cut_off_share": "completions/clipped_ratio",
    "logged/steps_done": "steps_done",
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_losses_metrics_and_gradients_equal_trl(config, variant, tokenizer, tmp_path, monkeypatch):
    keys = VARIANTS[variant]
    samples = []
    generate = Model.generate

    def recording_generate(model, prompts, **options):
        samples.append((prompts, generate(model, prompts, **options)))
        return samples[-1][1]

    monkeypatch.setattr(Model, "generate", recording_generate)
    lines = engine.train(config | keys | {"output_dir": tmp_path / "ours"})
    assert len(samples) == 2
    assert 0 < lines[0]["cut_off_share"] < 1
    theirs, their_update = train_with_trl(config, keys, samples, tokenizer, tmp_path / "trl")

    for line, their_line in zip(lines, theirs, strict=True):
        for key in ("loss", "grad_norm", "kl", "reward", "reward_std", "rewards/short/mean", *TRL_NAMES):
            if TRL_NAMES.get(key, key) in their_line:
                assert line[key] == pytest.approx(their_line[TRL_NAMES.get(key, key)], rel=1e-4, abs=1e-6), key
        if variant in ("dapo", "grpo", "dr_grpo"):
            assert line["clipped_share"] == pytest.approx(their_line["clip_ratio/region_mean"])
    if "num_iterations" in keys:
        assert 0 < max(line["clipped_share"] for line in lines) < 1
    assert [line["no_signal_share"] for line in (lines[0], lines[-1])] == [0, 0.5]
    reference.assert_same(update(config, tmp_path / "ours"), their_update)


def test_advantages_of_equal_and_missing_rewards_are_zero():
    nan = np.nan
    values = np.array([[0.1, 0.1, 0.1], [nan, 5, nan], [nan, nan, nan], [1, nan, 3]])
    expected = np.zeros_like(values)
    expected[3] = [-1, 0, 1]
    assert (group_advantages(values, "none") == expected).all()
    assert group_advantages(values, "group") == pytest.approx(expected / (2**0.5 + 1e-4))


# All that makes a step depend on those before it. The stop comes between two steps on one batch of samples.
WHOLE_RUN = {
    "num_iterations": 2,
    "grpo_beta": 0.5,
    "val_size": 1,
    "eval_steps": 2,
    "epochs": 2,
    "add_tokens": ["<new>"],
    "learning_rate": 0.03,
}


@pytest.fixture(scope="module")
def one_process(config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    return folder, engine.train(config | WHOLE_RUN | {"output_dir": folder})


def assert_same_run(lines, folder, one_process):
    expected_folder, expected_lines = one_process
    assert_same_lines(lines, expected_lines)
    for line, expected in zip(lines, expected_lines, strict=True):
        assert line["reward"] == expected["reward"]
    reference.assert_same(runs.adapter_of(folder), runs.adapter_of(expected_folder), tolerance=1e-5)


def train_in_each_mode(config, modes, folder):
    return [engine.train(config | {"parallel": mode, "output_dir": folder / mode}) for mode in modes]


def test_each_mode_equals_one_process(config, one_process, tmp_path):
    modes = ["ddp", "fsdp", "pipeline", "zero3"]
    for by_mode in run_ranks(2, train_in_each_mode, config | WHOLE_RUN | {"micro_batch_tokens": 60}, modes, tmp_path):
        for mode, lines in zip(modes, by_mode, strict=True):
            assert_same_run(lines, tmp_path / mode, one_process)


def test_a_run_that_is_stopped_within_a_batch_of_samples_resumes_to_the_same(config, one_process, tmp_path):
    config = config | WHOLE_RUN | {"output_dir": tmp_path}
    runs.stop_after(config | {"parallel": "fsdp"}, 3, 2)
    assert_same_run(engine.train(config), tmp_path, one_process)


def train_until_the_starting_weights_are_in_use(config):
    load = StartingWeights.load
    calls = []

    def load_and_stop(weights):
        load(weights)
        calls.append(weights)
        if len(calls) == 2:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(20)

    StartingWeights.load = load_and_stop
    engine.train(config)


def test_a_stop_while_the_reference_runs_saves_the_trained_weights(config, one_process, tmp_path):
    config = config | WHOLE_RUN | {"output_dir": tmp_path}
    statuses, printed = run_to_failure(1, train_until_the_starting_weights_are_in_use, config)
    assert statuses == [75], printed
    assert runs.checkpoints_in(tmp_path) == [2]
    assert_same_run(engine.train(config), tmp_path, one_process)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", r"fragile raised ZeroDivisionError in line \d+ .* first for .*rows.jsonl, row 3"),
        ("nan", "fragile returned nan for .*rows.jsonl, row 3"),
        ("count", "fragile returned 3 values for the 4 answers to .*rows.jsonl, row 3"),
    ],
)
def test_a_reward_that_fails_ends_the_run_with_a_checkpoint(config, fault, message, tmp_path):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", [row | {"folder": str(tmp_path)} for row in ROWS])
    config = config | {"data": data, "reward": reward("fragile"), "reward_weights": None, "global_batch_size": 1}
    expected = engine.train(config | {"output_dir": tmp_path / "unbroken"})

    (tmp_path / rewards.FAULT_FILE).write_text(fault)
    with pytest.raises(engine.InputError, match=f"{message}.* resume from {tmp_path}/run/checkpoint-2"):
        engine.train(config | {"output_dir": tmp_path / "run"})
    (tmp_path / rewards.FAULT_FILE).unlink()
    assert_same_lines(engine.train(config | {"output_dir": tmp_path / "run"}), expected)


def test_a_checkpoint_does_not_name_the_code_to_run(config, one_process, tmp_path):
    folder, _ = one_process
    assert "rewards.py" not in (folder / "checkpoint-8/checkpoint.json").read_text()
    keys = {"model": config["model"], "data": config["data"], "resume": folder, "output_dir": tmp_path}
    with pytest.raises(engine.InputError, match="reward is not set"):
        engine.train(keys)


def test_the_best_step_has_the_highest_reward_and_eval_agrees(config, tmp_path, said):
    from engine.config.result_settings import EvalSettings
    from engine.export.evaluate import evaluate

    keys = {"val_size": 3, "epochs": 5, "keep_best": True, "report_rows": 2, "learning_rate": 0.3}
    lines = engine.train(config | keys | {"output_dir": tmp_path})
    held_out = [line["eval_reward"] for line in lines]
    assert max(held_out) > held_out[-1]
    assert (
        f"Validation reward: {lines[0]['initial_eval_reward']:.4f} before training, {max(held_out):.4f} after"
        in said.text
    )
    scores = evaluate(str(tmp_path), EvalSettings(reward=config["reward"], reward_weights=config["reward_weights"]))
    assert scores["adapter"]["reward"] == pytest.approx(max(held_out))

    report = (tmp_path / "report.html").read_text()
    plots = ["reward", "reward_low_ids", "reward_short", "spread", "no_signal", "answer_tokens", "cut_off", "loss"]
    assert "".join(f'<div id="{name}"></div>' for name in plots) in report
    assert "Answers before and after" in report
    card = (tmp_path / "README.md").read_text()
    assert f"| Validation reward | {max(held_out):.4f} |" in card
    assert os.path.dirname(rewards.__file__) not in report + card + (tmp_path / "metrics.jsonl").read_text()


def test_equal_rewards_change_nothing_and_the_last_line_says_why(config, tmp_path, said):
    engine.train(config | {"reward": reward("constant"), "reward_weights": None, "output_dir": tmp_path})
    assert not any(change.any() for change in update(config, tmp_path).values())
    assert "all answers to a prompt always had the same reward" in said.text


def test_rows_that_exact_match_cannot_score_are_counted(config, tmp_path, said):
    rows = [{"prompt": "say hello", "answer": answer} for answer in ("hello", ["a", "b"], "", "one " * 200)]
    keys = {"data": tiny.write_jsonl(tmp_path / "rows.jsonl", rows), "max_length": 100, "max_steps": 1}
    engine.train(config | keys | {"reward": "exact_match", "reward_weights": None, "output_dir": tmp_path / "run"})
    assert "exact_match gives no reward for 2 of 4 rows" in said.text
    assert f"(first {tmp_path}/rows.jsonl, row 2)" in said.text


def test_the_learning_rate_has_a_default_of_its_own(config, tmp_path):
    (line,) = engine.train(config | {"learning_rate": None, "max_steps": 1, "output_dir": tmp_path})
    assert line["learning_rate"] == 2e-5


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"objective": "grpo", "reward": None, "reward_weights": None}, "reward is not set"),
        ({"reward_weights": [1]}, "got 1 for 2 rewards"),
        ({"reward": ["exact_match"] * 2}, "no row has an answer for exact_match"),
        ({"reward": [reward("short")] * 2}, "named twice"),
        ({"max_length": 9}, "none of the 4 rows .* max_new_tokens 9 in max_length 9 .* lower max_new_tokens"),
        ({"num_generations": 1}, "num_generations: got '1'"),
        ({"temperature": 0}, "temperature: got '0'"),
        ({"train_on_inputs": True}, "GRPO trains only on the answers"),
        ({"dpo_beta": 0.3}, "dpo_beta: only objective: dpo reads it, and this run's is grpo"),
    ],
)
def test_refusals(config, keys, message, tmp_path):
    with pytest.raises(engine.InputError, match=message):
        engine.train(config | keys | {"output_dir": tmp_path})


def test_a_reward_is_refused_under_another_objective(base, tmp_path):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"text": "one two"}])
    with pytest.raises(engine.InputError, match="reward: only objective: grpo reads it"):
        engine.train({"model": base, "data": data, "objective": "sft", "reward": "exact_match", "output_dir": tmp_path})
