"""`lorafleet generate`."""

import io
import json
import shutil
import subprocess
import sys

import pytest
import torch

import engine
from engine.cli import generate as command
from engine.cli import merge
from engine.config.result_settings import GenerateSettings
from engine.export.inference import RunOrModel
from engine.hardware.profile import GpuProfile
from engine.text import printable
from engine.training.model import Model
from tests.support import reference, tiny
from tests.support.rows import call, chat, result
from tests.support.tickets import SYSTEM, TICKETS, prompt_of


@pytest.fixture
def printed(capsys):
    def run(*arguments):
        capsys.readouterr()
        command.run(list(map(str, arguments)))
        return capsys.readouterr().out

    return run


@pytest.fixture
def prompts(monkeypatch):
    """The text of each prompt that the model gets."""
    texts = []
    stream = Model.stream
    generate = Model.generate

    def noting_stream(model, ids, *others, **options):
        texts.append(model.tokenizer.decode(ids))
        return stream(model, ids, *others, **options)

    def noting_generate(model, all_ids, **options):
        texts.extend(map(model.tokenizer.decode, all_ids))
        return generate(model, all_ids, **options)

    monkeypatch.setattr(Model, "stream", noting_stream)
    monkeypatch.setattr(Model, "generate", noting_generate)
    return texts


def as_served(*messages):
    return tiny.make_tokenizer().apply_chat_template(list(messages), add_generation_prompt=True, tokenize=False)


def lines_of(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.mark.parametrize(
    ("name", "quantize"), [("llama", "none"), ("qwen3", "nf4"), ("qwen3.5-with-images", "none"), ("gpt2", "none")]
)
def test_it_gives_the_trained_answer_and_stops(zoo, name, quantize, tmp_path, capsys):
    answer = "<new> one \x1b two"
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"instruction": "say", "output": answer}])
    config = {"model": zoo(name)[0], "data": data, "output_dir": tmp_path / "run", "add_tokens": ["<new>"]}
    metrics = engine.train(
        config | {"train_embeddings": "all", "quantize": quantize, "max_steps": 30, "learning_rate": 1e-2}
    )
    assert metrics[-1]["loss"] < 0.1
    capsys.readouterr()
    command.run([str(tmp_path / "run"), "--prompt", "say"])
    assert capsys.readouterr().out == "<new> one \\x1b two\n"


def test_an_added_token_gets_the_per_layer_inputs_that_it_had_in_training(zoo, tmp_path):
    model = engine.load(zoo("gemma4")[0], add_tokens=["<new>"], dtype="fp32")
    model.save_adapter(tmp_path)
    loaded = RunOrModel.open(str(tmp_path), GenerateSettings(dtype="fp32")).load(4, 1)
    row = engine.Example([5, tiny.VOCAB, 7, 9])
    assert reference.error(loaded.logprobs([row])[0], model.logprobs([row])[0]) < 1e-5


def test_answers_equal_those_of_transformers_with_and_without_an_adapter_that_peft_wrote(base, adapter, printed):
    tokenizer = tiny.make_tokenizer()
    ids = torch.tensor([tokenizer("one two")["input_ids"]])

    def expected(model):
        tokens = model.generate(input_ids=ids, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :]
        return printable(tokenizer.decode(tokens)) + "\n"

    flags = ["--prompt", "one two", "--raw", "--max_new_tokens", 6, "--dtype", "fp32"]
    with_adapter = expected(reference.load(base, adapter))
    without = expected(tiny.load_model(base))
    assert with_adapter != without
    assert printed(adapter, *flags) == with_adapter
    assert printed(adapter, *flags, "--base") == without
    assert printed(base, *flags) == without


def test_a_file_is_read_with_the_saved_formats_and_needs_no_answers(ticket_run, tmp_path, printed, prompts):
    (tmp_path / "new.csv").write_text("Body,Subject\n" + "".join(f'"{t["body"]}",{t["subject"]}\n' for t in TICKETS))
    expected = [{"prompt": prompt_of(ticket), "answer": ticket["label"]} for ticket in TICKETS]
    assert lines_of(printed(ticket_run, "--data", tmp_path / "new.csv")) == expected
    assert prompts[0] == as_served(SYSTEM, *chat(prompt_of(TICKETS[0])))

    merge.run([str(ticket_run), str(tmp_path / "merged")])
    assert lines_of(printed(tmp_path / "merged", "--data", tmp_path / "new.csv")) == expected
    (tmp_path / "lines.txt").write_text("\n\n".join(map(prompt_of, TICKETS)))
    assert lines_of(printed(ticket_run, "--data", tmp_path / "lines.txt")) == expected


def test_rows_of_every_shape_give_their_prompts(ticket_run, tmp_path, printed, prompts):
    with_tools = {"messages": [*chat("a"), {"role": "assistant", "tool_calls": [call("f")]}, result("r")]}
    rows = [
        {"prompt": "a\u2028\x9b\x7fé"},
        {"question": "a", "answer": "left out"},
        {"messages": chat("a", "b", "c", "left out")},
        {"prompt": chat("a"), "system": "own"},
        {"prompt": "a", "completion": "left out"},
        {"input_ids": [5, 6, 7], "labels": [-100, -100, 7]},
        {"text": "a"},
        with_tools | {"tools": [{"name": "f"}]},
    ]
    output = printed(ticket_run, "--data", tiny.write_jsonl(tmp_path / "rows.jsonl", rows), "--max_new_tokens", 1)
    assert output.startswith('{"prompt": "a\\u2028\\u009b\\u007fé", ')
    assert [line["prompt"] for line in lines_of(output)[1:3]] == ["a", [SYSTEM, *chat("a", "b", "c")]]
    assert prompts[1:7] == [
        as_served(SYSTEM, *chat("a")),
        as_served(SYSTEM, *chat("a", "b", "c")),
        as_served(SYSTEM | {"content": "own"}, *chat("a")),
        f"<s>{SYSTEM['content']}\n\na",
        tiny.make_tokenizer().decode([5, 6]),
        "<s>a",
    ]
    tokenizer = tiny.make_tokenizer()
    rows[-1]["messages"].append({"role": "assistant", "content": "b"})
    (trained,) = engine.read_examples(rows[-1:], tokenizer, system_prompt=SYSTEM["content"])
    assert tokenizer.decode(trained.input_ids) == f"{prompts[7]}b<|im_end|>\n"


def test_a_flag_replaces_or_removes_the_saved_system_prompt(ticket_run, printed, prompts):
    for flags in ([], ["--system", "other"], ["--system", ""], ["--raw"]):
        printed(ticket_run, "--prompt", "a", "--max_new_tokens", 1, *flags)
    other = SYSTEM | {"content": "other"}
    assert prompts == [as_served(SYSTEM, *chat("a")), as_served(other, *chat("a")), as_served(*chat("a")), "<s>a"]


def test_the_library_adds_the_saved_system_prompt_too(short_base, ticket_run):
    model = engine.load(short_base, init_adapter=ticket_run)
    question = chat(prompt_of(TICKETS[0]))
    (implied,), (explicit,) = model.generate([question, [SYSTEM, *question]])
    assert torch.allclose(implied.logprobs, explicit.logprobs, atol=1e-6)


def test_a_chat_remembers_its_turns_as_far_as_the_positions_allow(ticket_run, short_base, tmp_path, printed, prompts):
    question = prompt_of(TICKETS[0])

    def chat_with(*flags):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "stdin", io.StringIO(f"{question}\n\nhalf a character: \udc80\nb\n"))
            return printed(ticket_run, "--max_new_tokens", 4, *flags)

    assert chat_with().startswith(f"{TICKETS[0]['label']}\n")
    assert prompts == [as_served(SYSTEM, *chat(question)), as_served(SYSTEM, *chat(question, TICKETS[0]["label"], "b"))]
    small = shutil.copytree(short_base, tmp_path / "small")
    positions = len(tiny.make_tokenizer()(prompts[0])["input_ids"]) + 6
    config = json.loads((small / "config.json").read_text()) | {"max_position_embeddings": positions}
    (small / "config.json").write_text(json.dumps(config))
    chat_with("--model", small)
    assert prompts[2:] == [prompts[0], as_served(SYSTEM, *chat("b"))]


def test_two_ranks_share_one_chat(ticket_run):
    arguments = [sys.executable, "-m", "engine", "generate", ticket_run, "--nproc", "2", "--parallel", "pipeline"]
    if torch.cuda.device_count() == 1:
        pytest.skip("--nproc needs a GPU for each rank")
    done = subprocess.run(arguments, input=prompt_of(TICKETS[1]), capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout) == (0, f"{TICKETS[1]['label']}\n"), done.stderr


def test_a_prompt_beyond_the_models_positions_is_refused_with_its_place(zoo, tmp_path, printed):
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "a"}, {"prompt": "x" * 3000}])
    with pytest.raises(engine.InputError, match=r"row 2: the prompt has \d+ tokens, which this model cannot continue"):
        printed(zoo("gpt2")[1], "--data", rows)


def test_other_weights_are_refused(short_base, tmp_path, printed):
    base = shutil.copytree(short_base, tmp_path / "base")
    engine.load(base).save_adapter(tmp_path / "run")
    tiny.write_model(base, num_hidden_layers=2, initializer_range=0.2)
    with pytest.raises(engine.InputError, match=r"differ from those that .* was trained on"):
        printed(tmp_path / "run", "--prompt", "a")


def test_a_base_that_was_fp8_runs_on_a_gpu_without_it(adapter, printed, monkeypatch):
    monkeypatch.setattr(GpuProfile, "fp8", False)
    flags = ["--prompt", "a", "--max_new_tokens", 4]
    assert printed(adapter, *flags, "--quantize", "fp8") == printed(adapter, *flags)


def test_sampling_follows_the_seed(adapter, capsys):
    def answer(*flags):
        command.run([str(adapter), "--prompt", "one two", "--max_new_tokens", "8", *flags])
        return capsys.readouterr().out

    hot = ["--temperature", "2"]
    assert answer(*hot) == answer(*hot)
    assert len({answer(), answer("--raw"), answer("--system", "think"), answer(*hot), answer(*hot, "--seed", "1")}) == 5


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--prompt", "a", "--data", "b"], "Keep one of them"),
        (["--prompt", "a", "--prompt_format", "{b}"], "says how to read --data"),
        (["--prompt", "two", "words"], "in quotes"),
        (["--prompt", "a", "--raw", "--system", "b"], "--system needs a chat template"),
        (["--prompt", "a", "--max_tokens", "3"], "Did you mean 'max_new_tokens'"),
    ],
)
def test_refusals(adapter, flags, message):
    with pytest.raises(engine.InputError, match=message):
        command.run([str(adapter), *flags])
