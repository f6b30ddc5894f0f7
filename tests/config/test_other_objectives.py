"""Axolotl's and LLaMA-Factory's configs for DPO, ORPO, SimPO, KTO and GRPO."""

import json

import pytest
import yaml

import engine
from engine.config.read import from_values
from engine.config.schema import Config
from engine.training.loop.dataset import batch_size_on
from tests.support import tiny

AXOLOTL = {"base_model": "m", "adapter": "lora", "data": "d"}
FACTORY = {"model_name_or_path": "m", "finetuning_type": "lora", "data": "d"}
GRPO = AXOLOTL | {"rl": "grpo"}


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (AXOLOTL | {"rl": "orpo", "orpo_alpha": 0.3}, {"objective": "orpo", "orpo_beta": 0.3, "dpo_beta": 0.1}),
        (AXOLOTL | {"rl": "orpo", "orpo_alpha": 0.3, "rl_beta": 0.2}, {"orpo_beta": 0.2}),
        (AXOLOTL | {"rl": "dpo", "trl": {"beta": 0.4}, "rl_beta": 0.2, "orpo_alpha": 0.3}, {"dpo_beta": 0.4}),
        (AXOLOTL | {"rl": "kto", "rl_beta": 0.5}, {"objective": "kto", "kto_beta": 0.5, "dpo_beta": 0.1}),
        (AXOLOTL | {"rl": "simpo"}, {"objective": "simpo", "simpo_beta": 0.1, "simpo_sft_weight": 1}),
        (AXOLOTL | {"rl": "simpo", "rl_beta": 2.5, "cpo_alpha": 0}, {"simpo_beta": 2.5, "simpo_sft_weight": 0}),
        (AXOLOTL | {"objective": "simpo"}, {"simpo_beta": 2, "simpo_sft_weight": 0}),
        (AXOLOTL | {"trl": {"temperature": 0.5, "top_k": 4}}, {"objective": "auto", "temperature": 1}),
        (FACTORY | {"stage": "dpo", "pref_loss": "sigmoid", "pref_beta": 0.2}, {"objective": "dpo", "dpo_beta": 0.2}),
        (FACTORY | {"stage": "dpo", "pref_loss": "orpo", "pref_beta": 0.2}, {"objective": "orpo", "orpo_beta": 0.2}),
        (
            FACTORY | {"stage": "dpo", "pref_loss": "simpo", "adapter_name_or_path": "sft"},
            {"objective": "simpo", "simpo_beta": 0.1, "simpo_sft_weight": 0, "dpo_reference": "start"},
        ),
        (FACTORY | {"stage": "sft", "pref_loss": "orpo", "temperature": 0.9}, {"objective": "sft", "temperature": 1}),
        (GRPO | {"rl_beta": 0.04}, {"grpo_beta": 0.04, "max_length": 2048}),
        (
            GRPO | {"sequence_len": 100, "trl": {"max_completion_length": 30, "scale_rewards": False, "epsilon": 0.1}},
            {"max_length": 130, "max_new_tokens": 30, "scale_rewards": "none", "grpo_epsilon": 0.1},
        ),
        (GRPO | {"trl": {"reward_funcs": ["my.rewards.right"]}}, {"reward": ("my/rewards.py:right",)}),
        (GRPO | {"load_best_model_at_end": True, "metric_for_best_model": "eval_reward"}, {"keep_best": True}),
    ],
)
def test_settings(values, expected):
    assert from_values(Config, values).model_dump(include=set(expected)) == expected


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (FACTORY | {"stage": "rm"}, "stage: lorafleet has no training of reward models"),
        (FACTORY | {"stage": "dpo", "pref_loss": "hinge"}, "pref_loss: lorafleet has no hinge loss"),
        (FACTORY | {"stage": "kto", "adapter_name_or_path": "sft"}, "no KTO against the base"),
        (
            AXOLOTL | {"rl": "dpo", "dpo_loss_type": ["sigmoid", "sft"]},
            "dpo_loss_type: lorafleet has no loss other than",
        ),
        (GRPO | {"trl": {"top_k": 20}}, "trl.top_k: lorafleet has no top-k sampling"),
        (GRPO | {"trl": {"loss_type": "bnpo"}}, "trl.loss_type: got 'bnpo'"),
        (GRPO | {"trl": {"reward_funcs": ["org/reward-model"]}}, "has no reward models"),
        (GRPO | {"micro_batch_size": 8, "trl": {"generation_batch_size": 32}}, "no sampling for several steps ahead"),
        (GRPO | {"datasets": [{"path": "a", "type": "my.transform"}], "data": None}, "runs no code to transform rows"),
    ],
)
def test_refusals(values, message):
    with pytest.raises(engine.InputError, match=message):
        from_values(Config, values)


@pytest.mark.parametrize(
    ("keys", "ranks", "expected"),
    [
        ({"rl": "grpo", "trl": {"num_generations": 16, "generation_batch_size": 8}}, 4, 2),
        ({"rl": "grpo"}, 3, 3),
        ({"context_parallel_size": 2}, 4, 16),
        ({"context_parallel": {"size": 2, "backend": "ring"}, "tensor_parallel_size": 2}, 8, 16),
        ({"tensor_parallel_size": 4}, 1, 8),
    ],
)
def test_the_batch_on_several_ranks(keys, ranks, expected):
    config = from_values(Config, AXOLOTL | {"micro_batch_size": 2, "gradient_accumulation_steps": 4} | keys)
    assert batch_size_on(ranks, config) == expected


def scores(history):
    return [(line["loss"], line["grad_norm"], line["tokens"]) for line in history]


def test_axolotls_grpo_is_the_run_of_our_own_keys(short_base, tmp_path):
    (tmp_path / "scores.py").write_text(
        "def low(completion_ids, **others):\n    return [-ids[0] / 100 for ids in completion_ids]"
    )
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"question": word} for word in ("one", "two", "say", "six")])
    common = {"max_steps": 2, "warmup_steps": 0, "learning_rate": 0.01, "lr_scheduler": "linear"}
    theirs = {
        "base_model": str(short_base),
        "adapter": "lora",
        "rl": "grpo",
        "trl": {"reward_funcs": ["scores.low"], "num_generations": 3, "max_completion_length": 4, "beta": 0.5},
        "vllm": {"port": 8000},
        "datasets": [{"path": str(data)}],
        "micro_batch_size": 3,
        "gradient_accumulation_steps": 2,
        "output_dir": str(tmp_path / "theirs"),
    }
    (tmp_path / "run.yml").write_text(yaml.safe_dump(theirs | common))
    ours = {
        "model": short_base,
        "data": data,
        "reward": f"{tmp_path}/scores.py:low",
        "num_generations": 3,
        "max_new_tokens": 4,
        "grpo_beta": 0.5,
        "global_batch_size": 2,
        "output_dir": tmp_path / "ours",
    }
    history = engine.train(tmp_path / "run.yml")
    assert scores(history) == scores(engine.train(ours | common))
    assert history[1]["kl"] > 0


def test_both_tools_kto_is_the_run_of_our_own_keys(short_base, tmp_path):
    answers = [("say one", "one", True), ("say two", "ten", False), ("say six", "six", True)]
    common = {"max_steps": 2, "warmup_steps": 0, "learning_rate": 0.01, "lr_scheduler": "linear"}
    common |= {"model": short_base, "global_batch_size": 3, "lora_r": 4, "lora_alpha": 4}
    rows = [{"instruction": prompt, "output": answer, "label": label} for prompt, answer, label in answers]
    ours = {"objective": "kto", "data": rows, "kto_beta": 0.5, "kto_desirable_weight": 0.6}
    expected = scores(engine.train(common | ours | {"output_dir": tmp_path / "ours"}))

    rows = [{"prompt": prompt, "completion": answer, "label": label} for prompt, answer, label in answers]
    source = {"path": str(tiny.write_jsonl(tmp_path / "ultra.jsonl", rows)), "type": "chatml.ultra"}
    axolotl = {"adapter": "lora", "rl": "kto", "rl_beta": 0.5, "kto_desirable_weight": 0.6, "datasets": [source]}
    assert scores(engine.train(common | axolotl | {"output_dir": tmp_path / "axolotl"})) == expected

    tiny.write_jsonl(tmp_path / "liked.jsonl", [dict(zip(("q", "a", "liked"), row, strict=True)) for row in answers])
    entry = {"file_name": "liked.jsonl", "columns": {"prompt": "q", "response": "a", "kto_tag": "liked"}}
    (tmp_path / "dataset_info.json").write_text(json.dumps({"liked": entry}))
    factory = {"stage": "kto", "pref_beta": 0.5, "kto_chosen_weight": 0.6, "dataset": "liked", "dataset_dir": tmp_path}
    assert scores(engine.train(common | factory | {"output_dir": tmp_path / "factory"})) == expected
