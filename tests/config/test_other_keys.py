"""How other tools' keys are sorted: translated, listed as having no effect, or refused."""

import json

import pytest
import yaml
from safetensors.torch import load_file

import engine
from benchmarks import other_configs
from engine.config.other_tools import keys
from engine.config.other_tools.unsupported import UNSUPPORTED
from engine.config.other_tools.without_effect import WITHOUT_EFFECT
from engine.config.read import from_values, read_config
from engine.config.schema import Config
from tests.support import tiny

AXOLOTL = {"base_model": "m", "adapter": "lora", "data": "d"}
FACTORY = {"model_name_or_path": "m", "finetuning_type": "lora", "data": "d"}
REGEX = r"model.layers.[\d]+.(mlp|self_attn).(up|q){1,2}_proj"


def test_each_key_is_in_one_table():
    tables = (keys.RENAMED, keys.RENAMED_UNDER_GRPO, keys.COMPUTED)
    assert {key for table in tables for key in table} <= Config.model_fields.keys()
    names = [name for table in (*tables, WITHOUT_EFFECT) for group in table.values() for name in group.split()]
    names += [*UNSUPPORTED, *Config.model_fields]
    assert {name for name in names if names.count(name) > 1} == {"loss_type", "shuffle_dataset"}, "GRPO differs"


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (AXOLOTL | {"revision_of_model": "v2"}, {"revision": "v2"}),
        (AXOLOTL | {"dataset_exact_deduplication": True}, {"drop_duplicates": True}),
        (AXOLOTL | {"excess_length_strategy": "raise"}, {"long_rows": "refuse"}),
        (AXOLOTL | {"sequence_parallel_degree": 2}, {"context_parallel": 2}),
        (AXOLOTL | {"layer_offloading": True, "fp8": True}, {"offload_weights": "all", "quantize": "fp8"}),
        (AXOLOTL | {"bf16": "auto", "float32": True}, {"dtype": "fp32"}),
        (AXOLOTL | {"model_config": {"output_router_logits": True}}, {"output_router_logits": True}),
        (AXOLOTL | {"tokenizer_use_mistral_common": True}, {"chat_template": "mistral"}),
        (AXOLOTL | {"lora_modules_to_save": ["embed_in", "embed_out"]}, {"train_embeddings": "all"}),
        (AXOLOTL | {"curriculum_sampling": True}, {"shuffle": False}),
        (AXOLOTL | {"lr_scheduler": "constant", "warmup_ratio": 0.1}, {"warmup_steps": 0}),
        (AXOLOTL | {"wandb_project": "p", "wandb_mode": "offline"}, {"report_to": ()}),
        (
            AXOLOTL | {"lora_target_linear": True, "lora_target_modules": REGEX},
            {"lora_target_modules": ("all-linear", REGEX)},
        ),
        (
            AXOLOTL
            | {"special_tokens": {"eos_token": "<e>", "pad_token": "<p>", "additional_special_tokens": ["<e>"]}},
            {"eos_token": "<e>", "add_tokens": ("<e>",)},
        ),
        (FACTORY | {"use_kt": True, "kt_config": {"kt_num_threads": 9}}, {"offload_weights": "all"}),
        (FACTORY | {"moe_aux_loss_coef": 0.01}, {"router_aux_loss_coef": 0.01}),
        (FACTORY | {"default_system": "Be brief."}, {"system_prompt": "Be brief."}),
        (FACTORY | {"enable_thinking": "false"}, {"chat_template_kwargs": {"enable_thinking": False}}),
        (FACTORY | {"cutoff_len": 99, "max_length": 5}, {"max_length": 99}),
        (FACTORY | {"report_to": ["swanlab", "tensorboard"]}, {"report_to": ("tensorboard",)}),
    ],
)
def test_translated_keys(values, expected):
    assert from_values(Config, values).model_dump(include=set(expected)) == expected


@pytest.mark.parametrize(
    ("entry", "data", "columns"),
    [
        ({"data_files": ["a/*.json"], "revision": "v2"}, "hf://datasets/org/rows@v2/a/*.json", ()),
        ({"data_files": "a.json", "revision": "new/v2"}, "hf://datasets/org/rows@new%2Fv2/a.json", ()),
        ({"path": "hf://datasets/org/rows/a.json", "split": "train"}, "hf://datasets/org/rows/a.json", ()),
        ({"revision": "v2", "name": "en", "type": "alpaca:chat"}, "org/rows@v2:en:train", ()),
        ({"type": "summarizetldr"}, "org/rows", ("instruction=article", "output=summary")),
        ({"type": "completion", "field": "body"}, "org/rows", ("text=body",)),
    ],
)
def test_axolotls_data_sets(entry, data, columns):
    config = from_values(Config, {"base_model": "m", "datasets": [{"path": "org/rows"} | entry]})
    assert (config.data, config.columns) == (data, columns)


def test_keys_for_speed_and_logging_are_listed_and_change_nothing(said):
    listed = {
        "fused_attn_kernel": True,
        "use_ray": True,
        "activation_offloading": True,
        "peft_use_dora": False,
        "galore_rank": 8,
        "hf_hub_token": "hf_secret",
        "push_to_hub": True,
    }
    blocks = {"plugins": ["axolotl.integrations.swanlab.SwanLabPlugin"], "optim_args": {"foreach": False}}
    config = from_values(Config, AXOLOTL | listed | blocks | {"hub_model_id": "me/mine"})
    assert config == from_values(Config, AXOLOTL)
    assert all(name in said.text for name in (*listed, "SwanLabPlugin", "optim_args.foreach"))
    assert "`lorafleet publish outputs/run me/mine`" in said.text
    assert "hf_secret" not in said.text


def test_all_problems_are_reported_at_once(tmp_path):
    problems = {
        "rl: ebft": "energy-based",
        "liger_use_token_scaling: true": "weights tokens",
        "dataloader_drop_last: true": "last, smaller batch",
        "model_config: {rope_theta: 5}": "overrides of the model's config.json",
        "datasets: [{path: a, shards: 4}]": "no shards",
        "micro_batch_size: some": "Give a count",
        "sequence_lenn: 5": "Did you mean 'sequence_len'?",
        "use_doro: true": "unknown key. The command's",
        "sample_backend: hf": "v1 configs",
        "optimizer: muon": "It should be 'adamw'",
    }
    path = tmp_path / "run.yml"
    path.write_text("\n".join(problems))
    with pytest.raises(engine.InputError) as raised:
        read_config(path, ["--base_model", "m"])
    lines = str(raised.value).splitlines()[1:]
    assert len(lines) == len(problems)
    for number, reason in enumerate(problems.values(), start=1):
        assert any(f"line {number}, " in line and reason in line for line in lines), reason


def test_llama_factorys_data_with_images_is_refused(tmp_path):
    (tmp_path / "dataset_info.json").write_text(json.dumps({"seen": {"file_name": "a", "columns": {"images": "i"}}}))
    with pytest.raises(engine.InputError, match="has images, but lorafleet trains only on text"):
        from_values(Config, {"model": "m", "dataset": "seen", "dataset_dir": tmp_path})


def test_targets_are_chosen_as_peft_chooses_them(short_base, tmp_path):
    targets = ["q_proj", "up_proj", "in_proj"]
    config = AXOLOTL | {"base_model": short_base, "data": [{"text": "one two"}], "output_dir": tmp_path / "ours"}
    engine.train(config | {"lora_target_modules": targets, "peft_layers_to_transform": [1]})
    tiny.write_adapter(short_base, tmp_path / "peft", target_modules=targets, layers_to_transform=[1])
    ours, expected = (load_file(tmp_path / name / "adapter_model.safetensors") for name in ("ours", "peft"))
    assert ours.keys() == expected.keys()
    assert len(ours) == 4


def test_the_benchmark_counts_a_folder(tmp_path):
    config = {"base_model": "m", "adapter": "lora", "datasets": ["org/rows"]}
    variants = {"a": {}, "b": {"relora": True}, "c": {"datasets": ["org/vision"]}, "d": {"adapter": None}}
    for name, changes in variants.items():
        (tmp_path / f"{name}.yml").write_text(yaml.safe_dump(config | changes))
    refusal, summary = other_configs.report(tmp_path).splitlines()
    assert refusal.startswith("b.yml: line 5, relora: lorafleet has no ReLoRA")
    assert "1 of 2 text-only configs are accepted (50%); 1 others" in summary
