import pickle
from pathlib import Path

import pytest

import engine
from engine.config.manual import describe_keys, key_table
from engine.config.read import read_config
from engine.config.schema import Config

NEEDED = ["--model", "m", "--data", "d"]


def from_yaml(tmp_path, text, flags=NEEDED, encoding="utf-8"):
    (tmp_path / "run.yaml").write_bytes(text.encode(encoding))
    return read_config(tmp_path / "run.yaml", flags)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_as_people_write_it(tmp_path, encoding):
    text = "learning_rate: 1e-4\r\nmax_steps:\r\nlora_r: 4\r\noutput_dir: 007\r\n"
    text += "shuffle: no\r\nquantize: none\r\nrecompute: 1\r\n"
    config = from_yaml(tmp_path, text, [*NEEDED, "--lora-r=8"], encoding)
    assert config == Config(
        model="m", data="d", learning_rate=1e-4, lora_r=8, output_dir="007", shuffle=False, recompute=1
    )


@pytest.mark.parametrize(
    "words", [["[q_proj,v_proj,q_proj]"], ["['q_proj','v_proj']"], ["q_proj,v_proj"], ["q_proj", "v_proj"]]
)
def test_lists(words):
    assert read_config(None, [*NEEDED, "--lora_target_modules", *words]).lora_target_modules == ("q_proj", "v_proj")


@pytest.mark.parametrize("words", [["15,7.5"], ["[15, 7.5]"], ["15GiB", "7.5", "GB"]])
def test_sizes(words):
    config = read_config(None, [*NEEDED, "--host_memory", "2 GiB", "--gpu_memory", *words])
    assert (config.gpu_memory, config.host_memory) == ((15, 7.5), 2)


def test_values_with_dashes_and_equals_signs_are_not_taken_for_flags():
    config = read_config(None, [*NEEDED, "--add-tokens=<a>", "->", "-h=1", "--output_dir=--out", "--eos_token", "-x"])
    assert (config.add_tokens, config.output_dir, config.eos_token) == (("<a>", "->", "-h=1"), "--out", "-x")


def test_switches_and_shorthands():
    config = read_config(
        None, ["--use_rslora", "--shuffle", "False", "--recompute", "--lora_target_modules", "all-linear", *NEEDED]
    )
    assert (config.use_rslora, config.shuffle, config.recompute) == (True, False, "all")
    assert config.lora_target_modules == ("all-linear",)


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("seed: 1\nlearning_rat: 1", NEEDED, "line 2, learning_rat: unknown key. Did you mean 'learning_rate'"),
        ("", [*NEEDED, "--epoch", "1"], "--epoch: unknown key. Did you mean 'epochs'"),
        ("", ["--data", "d"], "model is not set"),
        ("lora_r: 0", NEEDED, "line 1, lora_r: got '0'. It should be at least 1"),
        ("learning_rate: nan", NEEDED, "learning_rate: got 'nan'"),
        ("lora_dropout: 1", NEEDED, "lora_dropout: got '1'. It should be below 1"),
        ("dtype: half", NEEDED, "It should be 'auto', 'bf16', 'fp16' or 'fp32'"),
        ("gpu_memory: 8000MB", NEEDED, "line 1, gpu_memory: got '8000MB'"),
        ("gpu_memory: [8, 0]", NEEDED, "It should be 'auto' or above 0"),
        ("recompute: some", NEEDED, "or 'offload' or a whole number.$"),
        ("", [*NEEDED, "--eos_token", ""], "--eos_token: the value is empty"),
        ("dataset_config: en\ndata: org/rows", ["--model", "m"], "line 1, dataset_config: it does not apply to data"),
        ("seed: 1\nseed: 2", NEEDED, "line 2, seed: this key is set twice"),
        ("seed: [1", NEEDED, "run.yaml, line 1"),
        ("lora_r:\n  r: 8", NEEDED, "line 1, lora_r: got"),
        ("seed:\xa01", NEEDED, "Line 1 has a no-break space"),
        ("a: " + "[" * 5000, NEEDED, "line 1: it is nested over the limit of 20"),
        ("a: &a [*a]", NEEDED, "line 1: with its aliases, it is over the limit"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(2000)), NEEDED, "nested over"),
        (
            "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)),
            NEEDED,
            "line 7: with",
        ),
        ("#" * (2 << 20), NEEDED, "is over 1 MiB"),
        ("columns: {title: instruction}", NEEDED, "line 1, columns: got 'title=instruction'.*Write OURS=YOURS"),
        ("model: !!python/object/apply:os.getcwd []", ["--data", "d"], "line 1, model"),
        ("- a", NEEDED, "is not a config"),
        ("", [*NEEDED, "--lora_r"], "--lora_r: no value follows"),
        ("", ["stray", *NEEDED], "stray: unexpected argument"),
        ("", [*NEEDED, "--lora_d", "0"], "--lora_d: unknown key"),
        ("columns: {text: a, text: b}", NEEDED, "line 1, text: this key is set twice"),
        ("lora_target_modules: [[q_proj]]", NEEDED, "line 1, lora_target_modules: got .* flat list"),
        ("? [a]\n: 1", NEEDED, "line 1: a key is not plain text"),
        ("", [*NEEDED, "--seed", "1", "2"], "--seed: got 2 values"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_refusals(tmp_path, text, flags, message):
    with pytest.raises(engine.InputError, match=message):
        from_yaml(tmp_path, text, flags)


@pytest.mark.parametrize(
    "path", sorted((Path(__file__).parents[2] / "configs").glob("*.yaml")), ids=lambda path: path.name
)
def test_shipped_configs_are_valid(path):
    assert read_config(path, ["--data", "d"]).output_dir.startswith("outputs/")


def test_the_table_of_keys_in_the_docs_matches_the_schema():
    assert key_table() in (Path(__file__).parents[2] / "docs/config.md").read_text(), "run `make docs`"


@pytest.mark.parametrize(
    "words", [["instruction=a b,output=c"], ["question=a b", "answer=c"], ["{instruction: a b, output: c}"]]
)
def test_columns(words):
    assert read_config(None, [*NEEDED, "--columns", *words]).columns == ("instruction=a b", "output=c")


def test_a_regex_that_starts_with_a_bracket_is_no_list():
    flags = [*NEEDED, "--lora_target_modules", "[a-z.]+0.*q_proj", "v_proj"]
    assert read_config(None, flags).lora_target_modules == ("[a-z.]+0.*q_proj", "v_proj")


def test_help_has_no_markdown():
    assert not [key.name for key in describe_keys(Config) if ".md" in key.help() or "`" in key.help()]


def test_anchors_and_merges(tmp_path):
    config = from_yaml(tmp_path, "<<: {seed: 3, epochs: 2}\nlora_r: &r 4\nlora_alpha: *r\nepochs: 5")
    assert (config.seed, config.lora_alpha, config.epochs) == (3, 4, 5)


def test_all_problems_come_at_once_and_survive_the_way_between_ranks(tmp_path):
    text = "lora_r: 0\nlearning_rat: 1\ndtype: half\nuse_dora: true\nsweep: {epochs: [1, 2], seed: []}"
    with pytest.raises(engine.InputError) as raised:
        from_yaml(tmp_path, text, [*NEEDED, "--top_p", "2"])
    opening, *lines = str(pickle.loads(pickle.dumps(raised.value))).split("\n")
    assert opening == "There are 7 problems:"
    keys = {line.partition(":")[0].split()[-1] for line in lines}
    assert keys == {"lora_r", "learning_rat", "dtype", "use_dora", "epochs", "seed", "--top_p"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--seed -1", r"^There are 3 problems:\n  --seed: .*\n  model is not set.*\n  data is not set"),
        ("--modle m --data d", r"^--modle: unknown key. Did you mean 'model'\?[^\n]*$"),
        ("--seed --lora_r 1 2", r"--seed: no value follows.*\n  --lora_r: got 2 values"),
        ("--lora_flavour 1", r"unknown key\. The command"),
        ("--test_batch_size 1", r"unknown key\. The command"),
    ],
)
def test_problems_of_flags(flags, message):
    with pytest.raises(engine.InputError, match=message):
        read_config(None, flags.split())


def test_a_regular_expression_stays_whole(tmp_path):
    expression = r"model\.layers\.[0-3]{1,2}\.(q|v)_proj"
    assert from_yaml(tmp_path, f"lora_target_modules: '{expression}'").lora_target_modules == (expression,)
    for flags in ([expression, "a,b"], [expression, "--lora_exclude_modules", "a", "b"]):
        config = read_config(None, [*NEEDED, "--lora_exclude_modules", *flags])
        assert config.lora_exclude_modules == (expression, "a", "b")
