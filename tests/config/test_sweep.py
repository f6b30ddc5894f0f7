import pickle

import numpy as np
import pytest

import engine
from engine.config.read import from_values, read_config
from engine.config.schema import Config
from engine.config.sweep import combinations
from tests.config.test_read import NEEDED, from_yaml


def test_each_combination_is_the_config_that_its_flags_would_give():
    config = read_config(None, [*NEEDED, "--sweep", "learning_rate=1e-4,3e-4", "--sweep=lora-r=8,32", "--epochs=2"])
    runs = combinations(pickle.loads(pickle.dumps(config)))
    assert list(runs) == [f"learning_rate={rate},lora_r={rank}" for rate in (0.0001, 0.0003) for rank in (8, 32)]
    for name, run in runs.items():
        flags = [f"--{setting}" for setting in name.split(",")]
        alone = read_config(None, [*NEEDED, "--epochs=2", f"--output_dir=outputs/run/{name}", *flags])
        assert run == alone
        assert run.model_fields_set == alone.model_fields_set
        assert "sweep" not in run.model_dump()
    reordered = read_config(None, [*NEEDED, "--sweep=lora_r=32,8", "--sweep=learning_rate=1e-4,3e-4", "--epochs=2"])
    assert combinations(reordered) == runs


@pytest.mark.parametrize(
    ("text", "swept", "key", "expected"),
    [
        ("finetuning_type: lora\nlora_rank: 2", "lora_r: [4, 8]", "lora_alpha", [8, 16]),
        ("adapter: lora", "warmup_steps: [0, 5]", "warmup_steps", [0, 5]),
    ],
)
def test_another_tools_defaults_follow_the_swept_values(tmp_path, text, swept, key, expected):
    runs = combinations(from_yaml(tmp_path, f"{text}\nsweep:\n  {swept}")).values()
    assert [getattr(run, key) for run in runs] == expected
    assert not any(run.deferred.has_default_warmup for run in runs)


def test_lists_of_targets_and_arrays():
    config = read_config(None, [*NEEDED, "--sweep", "lora_target_modules=[q_proj,v_proj],[all-linear]"])
    assert list(combinations(config)) == ["lora_target_modules=q_proj+v_proj", "lora_target_modules=all-linear"]
    grid = {"seed": range(2), "learning_rate": np.logspace(-4, -3, 3)}
    assert len(combinations(from_values(Config, {"model": "m", "data": "d", "sweep": grid}))) == 6


def test_any_value_gives_a_folder_name_of_its_own():
    targets = ["../a", "..\\a", ".*/a", "a" * 300, "a" * 301, "A", "a", ["a+b"], ["a", "b"]]
    grid = dict.fromkeys(("lora_target_modules", "lora_exclude_modules"), targets) | {
        "lora_target_parameters": "b" * 99
    }
    names = list(combinations(from_values(Config, {"model": "m", "data": "d", "sweep": grid})))
    assert len({name.lower() for name in names}) == len(targets) ** 2
    assert all(len(name) <= 200 and "/" not in name and "\\" not in name for name in names)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("quantize=none,nf4", "--sweep quantize: it cannot vary, as a sweep's runs share one loaded base"),
        ("max_length=8,16", "share one set of tokenized rows"),
        ("epochs=1,2", "take their steps together"),
        ("dpo_beta=0.1,0.2", "share one objective"),
        ("learning_rat=1,2", "unknown key. Did you mean 'learning_rate'"),
        ("epoch=1,2", "unknown key. The"),
        ("learning_rate=1e-4,0.0001", "0.0001 is given twice"),
        ("lora_target_modules=[a,b],[b,a]", "is given twice"),
        ("seed=1 seed=2", "seed is given twice"),
        ("seed=", "the list is empty"),
        ("seed", "Write KEY=VALUE,VALUE"),
        ("lora_r=8,0", "--sweep lora_r: got '0'"),
        (f"seed={','.join(map(str, range(129)))} lora_r=1,2", "258 runs, over the limit of 256"),
        ("lora_target_modules=q_proj,v_proj", "Put each run's names in brackets"),
        ("lora_target_modules=[none],[q_proj]", "sweep lora_target_modules: the list is empty"),
        ("lora_alpha=8,16 --init_adapter a", "init_adapter decides it"),
        ("adam_beta2=0.9,0.99 --optimizer sgd", "sgd does not use it"),
        ("learning_rate=1,2 --lr 3", "--lr: the sweep sets learning_rate too"),
    ],
    ids=lambda value: value[:20],
)
def test_refusals(flags, message):
    with pytest.raises(engine.InputError, match=message):
        combinations(read_config(None, [*NEEDED, "--sweep", *flags.split()]))
