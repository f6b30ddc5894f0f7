import json
import math
import shlex

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import engine
from engine.config.other_tools import keys as other_keys
from engine.config.read import read_config
from engine.config.schema import Config
from tests.support import tiny
from tests.support.ranks import run_ranks

AXOLOTL = """
base_model: {model}
model_type: LlamaForCausalLM
strict: false
datasets:
  - path: {data}
    type: chat_template
    split: train
    field_messages: dialog
    message_property_mappings: {{role: who, content: says}}
    roles: {{user: [caller], assistant: [assistant]}}
chat_template: tokenizer_default
dataset_prepared_path: last_run_prepared
val_set_size: 0.2
output_dir: {out}
adapter: qlora
load_in_4bit: true
load_in_8bit: false
lora_model_dir:
lora_r: 4
lora_alpha: 8
lora_dropout: 0.05
lora_target_linear: true
sequence_len: 48
sample_packing: true
pad_to_sequence_len: true
wandb_project:
micro_batch_size: 1
gradient_accumulation_steps: 2
num_epochs: 2
optimizer: paged_adamw_32bit
learning_rate: 1e-3
warmup_ratio: 0.1
bf16: auto
gradient_checkpointing: true
gradient_checkpointing_kwargs:
  use_reentrant: false
flash_attention: true
evals_per_epoch: 2
saves_per_epoch: 1
special_tokens:
  bos_token: <s>
  pad_token: </s>
"""
FACTORY = """
### model
model_name_or_path: {model}
trust_remote_code: true
stage: sft
do_train: true
finetuning_type: lora
lora_rank: 4
lora_target: all
dataset: first, second
template: qwen
cutoff_len: 64
max_samples: 6
overwrite_cache: true
preprocessing_num_workers: 16
output_dir: {out}
logging_steps: 10
save_steps: 500
plot_loss: true
overwrite_output_dir: true
report_to: none
per_device_train_batch_size: 1
gradient_accumulation_steps: 3
num_train_epochs: 1.0
lr_scheduler_type: cosine
ddp_timeout: 180000000
resume_from_checkpoint: null
"""


def resolved(folder, *keys):
    config = yaml.safe_load((folder / "lorafleet.yaml").read_text())
    return [config[key] for key in keys]


def test_an_axolotl_config_runs_as_it_is(base, tmp_path, said):
    row = {"dialog": [{"who": "caller", "says": "say one"}, {"who": "assistant", "says": "one"}]}
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", [row] * 30)
    out = tmp_path / "out"
    (tmp_path / "run.yml").write_text(AXOLOTL.format(model=base, data=data, out=out))
    history = engine.train(tmp_path / "run.yml")
    size, quantize, schedule = resolved(out, "global_batch_size", "quantize", "lr_scheduler")
    assert abs(history[0]["tokens"] - 2 * 48) <= history[0]["tokens"] / size / 2, "a step is two packed sequences"
    assert (quantize, schedule, len(history)) == ("nf4", "cosine", 2 * math.ceil(24 / size))
    assert (sum("eval_loss" in line for line in history), len(list(out.glob("checkpoint-*")))) == (4, 2)
    for key, value in yaml.safe_load((tmp_path / "run.yml").read_text()).items():
        assert key in Config.model_fields or value is None or key in said.text, f"{key} was passed over in silence"
    again = engine.train(yaml.safe_load((out / "lorafleet.yaml").read_text()) | {"output_dir": tmp_path / "again"})
    assert [line["loss"] for line in again] == [line["loss"] for line in history]


def test_a_llama_factory_config_runs_as_it_is_on_two_ranks(base, tmp_path):
    folder = tmp_path / "data"
    folder.mkdir()
    tiny.write_jsonl(folder / "a.json", [{"instruction": "q", "output": "a"}] * 9)
    tiny.write_jsonl(folder / "b.json", [{"ask": "q", "reply": "a"}] * 9)
    second = {"file_name": "b.json", "columns": {"prompt": "ask", "response": "reply"}}
    (folder / "dataset_info.json").write_text(json.dumps({"first": {"file_name": "a.json"}, "second": second}))
    (tmp_path / "run.yaml").write_text(FACTORY.format(model=base, out=tmp_path / "out"))
    assert len(run_ranks(2, engine.train, tmp_path / "run.yaml")[0]) == 2 * 6 / (1 * 3 * 2)
    assert resolved(tmp_path / "out", "global_batch_size", "lora_alpha", "learning_rate") == [6, 8, 5e-5]


def from_flags(text, path=None):
    return read_config(path, ["--model", "m", "--data", "d", *shlex.split(text)])


@pytest.mark.parametrize(
    ("flags", "ours"),
    [
        *((f"--{name} m", {"model": "m"}) for name in ("model_name_or_path", "base_model", "model_name")),
        *((f"--{name} 9", {"max_length": 9}) for name in ("max_seq_length", "sequence_len", "cutoff_len")),
        *((f"--{name} 3", {"epochs": 3}) for name in ("num_train_epochs", "num_epochs")),
        *((f"--{name} [a,b]", {"lora_target_modules": ("a", "b")}) for name in ("target_modules", "lora_target")),
        *((f"--{name} a", {"init_adapter": "a"}) for name in ("lora_model_dir", "adapter_name_or_path")),
        *((f"--{name} 0.3", {"dpo_beta": 0.3}) for name in ("beta", "rl_beta", "pref_beta")),
        ("--batch_size 128 --micro_batch_size 4 --lora_rank 8", {"global_batch_size": 128, "lora_r": 8}),
        ("--per_device_train_batch_size 4 --gradient-accumulation-steps 8", {"global_batch_size": 32}),
        ("--lora_target_linear --lora_target lm_head", {"lora_target_modules": ("all-linear", "lm_head")}),
        ("--load_in_4bit --load_in_8bit False", {"quantize": "nf4"}),
        ("--load_in_8bit True", {"quantize": "int8"}),
        ("--quantization_bit 4 --rl dpo", {"quantize": "nf4", "objective": "dpo"}),
        ("--adapter qlora --lr_scheduler_type constant", {"quantize": "nf4", "lr_scheduler": "constant"}),
        ("--optim paged_adamw_8bit --warmup_ratio 0.03", {"optimizer": "adamw_8bit", "warmup_steps": 0.03}),
        ("--optimizer adamw_torch --max_steps -1 --wandb_project ''", {}),
        ("--val_set_size 2000 --resume_from_checkpoint a", {"val_size": 2000, "resume": "a"}),
        ("--fp16", {"dtype": "fp16"}),
        ("--fp16 False --bf16 True", {"dtype": "bf16"}),
        ("--wandb_project p", {"report_to": ("wandb",), "report_project": "p"}),
        ("--modules_to_save embed_tokens lm_head", {"train_embeddings": "all"}),
        ("--stage dpo", {"objective": "dpo", "lora_r": 8, "learning_rate": 5e-5, "epochs": 3}),
    ],
    ids=lambda value: str(value)[:30],
)
def test_flags_of_other_tools(flags, ours):
    assert from_flags(flags).model_dump() == Config(**{"model": "m", "data": "d"} | ours).model_dump()


@pytest.mark.parametrize(
    ("text", "data"),
    [
        ("data_path: a.json", "a.json"),
        ("dataset: org/name", "org/name"),
        ("dataset_name: org/name\ndataset_config: en\ndataset_train_split: test", "org/name:en:test"),
        (
            "datasets: [{path: org/name, type: alpaca, split: 'train[:9%]'}, {path: a.json}]",
            ("org/name:train[:9%]", "a.json"),
        ),
        ("datasets: [{path: json, data_files: [a.json, b.json]}]", ("a.json", "b.json")),
    ],
)
def test_data_of_other_tools(tmp_path, text, data):
    (tmp_path / "run.yaml").write_text(text)
    assert read_config(tmp_path / "run.yaml", ["--model", "m"]).data == data


def test_a_flag_wins_over_the_file_under_any_name(tmp_path):
    text = "base_model: x\ndatasets: [{path: y, type: odd}]\nmax_length: 5\nglobal_batch_size: 7\nload_in_4bit: true"
    (tmp_path / "run.yaml").write_text(text)
    config = from_flags("--cutoff_len 9 --micro_batch_size 2 --quantize none", tmp_path / "run.yaml")
    assert config.model_dump() == Config(model="m", data="d", max_length=9, global_batch_size=2).model_dump()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("use_dora: true", "line 1, use_dora: lorafleet has no DoRA, and ignoring the key would change the result"),
        ("neftune_noise_alpha: 5", "would change the result"),
        ("finetuning_type: full", "no method other than LoRA"),
        ("rl: ipo", "lorafleet has no IPO loss"),
        ("plugins: [my.Plugin]", "plugins cannot run"),
        ("cutoff_len: 5\nsequence_len: 6", "max_length.*Keep one"),
        ("bf16: true\nfp16: true", "dtype.*Keep one"),
        ("gradient_accumulation_steps: 4", "Set global_batch_size"),
        ("micro_batch_size: 1.5", "line 1, micro_batch_size: got '1.5'"),
        ("num_epochs: many", "line 1, num_epochs: got 'many'"),
        ("lora_modules_to_save: [norm]", "only embed_tokens and lm_head"),
        ("test_datasets: [{path: a, type: {format: 'Q: {instruction}'}}]", "format.*could change the result"),
        ("eval_dataset: absent", "absent is not a file, and data/dataset_info.json is missing"),
        ("cutof_len: 5", "Did you mean 'cutoff_len'"),
    ],
)
def test_refusals(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(engine.InputError, match=message):
        from_flags("", tmp_path / "run.yaml")


OTHERS = " ".join([*other_keys.RENAMED.values(), *other_keys.COMPUTED.values(), "plugins peft loss_type"]).split()
OTHERS += [*other_keys.BLOCKS, "optim_args", "hub_model_id", "wandb_mode"]
INNER = st.sampled_from(
    [
        "path",
        "type",
        "split",
        "name",
        "data_files",
        "roles",
        "field",
        "eos_token",
        "<<",
        "format",
        "reward_funcs",
        "size",
    ]
)
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=4)
    | st.sampled_from(["auto", "epoch", "lora", "grpo", "simpo"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(INNER, inner, max_size=3),
    max_leaves=5,
)
CONFIGS = st.dictionaries(st.sampled_from([*Config.model_fields, *OTHERS]), VALUES, max_size=3)


@settings(max_examples=400, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(CONFIGS, st.text('\n :-[]{}&*!a\\"', max_size=6), st.booleans())
def test_any_config_gives_settings_or_one_clear_error(tmp_path, values, noise, as_flags):
    needed = {"model": "m"} | ({} if "datasets" in values else {"data": "d"})
    if as_flags:
        text = yaml.safe_dump(needed)
        flags = [word for key, value in values.items() for word in (f"--{key}", str(value))]
    else:
        text = yaml.safe_dump(needed | values)
        flags = []
    if len(noise) > 4:  # so that most files stay valid YAML
        text += noise
    (tmp_path / "run.yaml").write_text(text)
    try:
        outcome = read_config(tmp_path / "run.yaml", flags).model
    except engine.InputError as error:
        outcome = any(place in str(error) for place in ("run.yaml", "--"))
    assert outcome


def test_axolotls_keys_for_experts(tmp_path):
    values = {
        "base_model": "m",
        "data": "d",
        "adapter": "qlora",
        "quantize_moe_experts": True,
        "plugins": ["axolotl.integrations.kernels.KernelsPlugin"],
        "use_scattermoe": True,
        "lora_target_parameters": tiny.EXPERTS,
    }
    path = tmp_path / "config.yaml"
    path.write_text(yaml.safe_dump(values))
    config = read_config(path)
    assert config.quantize == "nf4"
    assert config.lora_target_parameters == tuple(tiny.EXPERTS)
    assert config.lora_target_modules == ()
    assert read_config(path, ["--lora_target_linear", "true"]).lora_target_modules == ("all-linear",)
    with pytest.raises(engine.InputError, match="quantize always includes the experts"):
        read_config(path, ["--quantize_moe_experts", "false"])
