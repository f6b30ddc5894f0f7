"""What a config means by the keys that it leaves out or repeats."""

import json

import pytest

import engine
from engine.cli import data as data_command
from engine.config.read import from_values, read_config
from engine.config.schema import Config
from tests.support import tiny
from tests.support.rows import chat

AXOLOTL = {"base_model": "m", "adapter": "lora", "datasets": [{"path": "rows.jsonl", "type": "alpaca"}]}
FACTORY = {"model_name_or_path": "m", "finetuning_type": "lora", "data": "rows.jsonl"}
TRL = {"model_name_or_path": "m", "use_peft": True, "dataset_name": "rows.jsonl"}


def test_repeated_flags_join_or_the_last_wins(said):
    flags = "--model m --data a --data b --columns text=x --columns system=y --lora_r 4 --lora_r 8"
    config = read_config(None, [*flags.split(), "--lora_target_modules=q_proj", "--lora_target_modules=v_proj"])
    assert config.data == ("a", "b")
    assert config.columns == ("text=x", "system=y")
    assert config.lora_target_modules == ("q_proj", "v_proj")
    assert config.lora_r == 8
    assert "--lora_r is given 2 times, and the last value is used: 8." in said.text


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (AXOLOTL, {"long_rows": "drop", "max_length": 512, "lr_scheduler": "cosine"}),
        (FACTORY | {"template": "default"}, {"lora_r": 8, "epochs": 3, "chat_template": "human_assistant"}),
        (FACTORY | {"stage": "dpo", "adapter_name_or_path": "sft"}, {"dpo_reference": "base"}),
        (AXOLOTL | {"early_stopping_patience": 2}, {"keep_best": True}),
        (TRL, {"lora_alpha": 32, "lora_dropout": 0.05, "max_length": 1024}),
    ],
)
def test_the_other_tools_defaults_apply_and_are_printed(values, expected, said):
    config = from_values(Config, values)
    assert config.model_dump(include=set(expected)) == expected
    assert all(f"{key}: {value}" in said.text for key, value in expected.items())


def test_the_other_tools_keys_for_the_best_step():
    keys = {"load_best_model_at_end": True, "early_stopping_steps": 4, "eval_on_start": True, "save_strategy": "best"}
    config = from_values(Config, FACTORY | keys | {"metric_for_best_model": "eval_loss", "greater_is_better": False})
    assert (config.keep_best, config.early_stopping_patience) == (True, 4)
    config = from_values(Config, AXOLOTL | {"early_stopping_patience": "none", "metric_for_best_model": "bleu"})
    assert (config.keep_best, config.early_stopping_patience) == (False, 0)
    for key, value in {"metric_for_best_model": "bleu", "greater_is_better": True}.items():
        with pytest.raises(engine.InputError, match=f"{key}: .* lowest validation loss"):
            from_values(Config, FACTORY | keys | {key: value})


def test_a_full_fine_tunes_learning_rate_is_not_taken_for_lora(said):
    assert from_values(Config, TRL).learning_rate == 2e-4
    assert "learning_rate: 0.0002" in said.text


def test_axolotl_warms_up_and_drops_long_rows(short_base, tmp_path):
    rows = [{"instruction": "q", "output": "a"}] * 2 + [{"instruction": "q", "output": "a " * 60}]
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    config = AXOLOTL | {"base_model": short_base, "datasets": [{"path": str(data)}], "output_dir": tmp_path / "run"}
    history = engine.train(config | {"sequence_len": 40, "max_steps": 34})
    assert [line["learning_rate"] for line in history[:3]] == [0, 1e-4, 2e-4]
    assert len({line["tokens"] for line in history}) == 1


@pytest.mark.parametrize(
    "values",
    [
        AXOLOTL | {"datasets": [{"path": "some/corpus"}], "streaming": True},
        {"base_model": "m", "pretraining_dataset": [{"path": "some/corpus"}]},
    ],
)
def test_a_corpus_that_should_be_streamed_is_not_downloaded(values):
    with pytest.raises(engine.InputError, match="all of some/corpus would be downloaded"):
        from_values(Config, values)


def test_axolotls_prompt_pairs_get_the_template(base, tmp_path, capsys, tokenizer):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "q", "chosen": "a", "rejected": "b"}])
    config = {"base_model": str(base), "rl": "dpo", "datasets": [{"path": str(data), "type": "chatml.prompt_pairs"}]}
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    data_command.run([str(tmp_path / "config.yaml"), "--json"])
    found = [json.loads(line)["input_ids"] for line in capsys.readouterr().out.splitlines()]
    assert found == [tokenizer.apply_chat_template(chat("q", text), return_dict=True)["input_ids"] for text in "ab"]


@pytest.mark.parametrize("key", ["epochs", "max_steps", "warmup_steps", "global_batch_size", "lora_r"])
def test_a_number_beyond_any_run_is_refused(key):
    with pytest.raises(engine.InputError, match=f"--{key}: got"):
        read_config(None, ["--model", "m", "--data", "d", f"--{key}", "1" + "0" * 30])
