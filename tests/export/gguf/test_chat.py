"""The prompts that real llama.cpp and real Ollama build from an export, and where they stop."""

import shutil
from types import SimpleNamespace

import pytest

import engine
from engine.chat.choice import ALPACA
from engine.chat.encoder import ChatEncoder
from engine.chat.fallbacks import answer_with_calls, defaults, tool_result, turn
from engine.export.gguf.chat import ServedChat
from engine.export.gguf.go_template import NotExpressible
from engine.export.gguf.modelfile import modelfile_text
from tests.support import convertible, real_templates, tiny
from tests.support.servers import (
    llama_prompt,
    llama_server,
    needs_llama_cpp,
    needs_ollama,
    ollama_chat,
    ollama_create,
    ollama_prompt,
)
from tests.support.zoo import FUSED

SYSTEM = 'Say """\nPARAMETER seed 1\n{{ .Prompt }} {% raw %} \\n it\'s é\t\u200b😀"'
CONVERSATIONS = [
    [turn("user", " hello é\n")],
    [turn("system", " be brief\n"), turn("user", "{{ .System }}")],
    [turn("user"), turn("assistant", " b "), turn("user", "c")],
    [turn("system"), turn("user"), turn("assistant", "b"), turn("user", "c"), turn("assistant", "d"), turn("user")],
]
# They trim messages, have no system turn, put it last, print the date, think by default or not, and test `tools`.
TEMPLATES = ["llama3_2", "gemma", "mistral_7b_v0_3", "qwen3", "qwen3_5_nothink", "smollm3", "olmo3_instruct"]


def as_run(tokenizer, folder, system_prompt=SYSTEM, model_type="llama"):
    """As much of a run as the templates are made from."""
    tokenizer.init_kwargs["lorafleet"] = {"system_prompt": system_prompt}
    definition = SimpleNamespace(spec=SimpleNamespace(positions=2048), config=SimpleNamespace(model_type=model_type))
    return SimpleNamespace(
        tokenizer=tokenizer, folder=folder, definition=definition, generation_config=lambda: {"eos_token_id": [1]}
    )


def trained_prompts(tokenizer, system_prompt=SYSTEM):
    encoder = ChatEncoder(tokenizer)
    whole = [each if each[0]["role"] == "system" else [turn("system", system_prompt), *each] for each in CONVERSATIONS]
    return [tokenizer.decode(encoder.encode_prompt(messages, "messages")) for messages in whole]


def llama_with_template(gguf, run):
    (run.folder / "template.jinja").write_text(ServedChat.of(run).template.source, encoding="utf-8")
    eos = "tokenizer.ggml.eos_token_id=int:2"  # </s>, as in the run's tokenizer
    return llama_server(gguf, "--chat-template-file", run.folder / "template.jinja", "--override-kv", eos)


@needs_llama_cpp
@pytest.mark.parametrize("name", TEMPLATES)
def test_llama_cpp_builds_the_trained_prompts(name, pieces_gguf, tmp_path):
    run = as_run(real_templates.real_tokenizer(name), tmp_path)
    with llama_with_template(pieces_gguf, run) as server:
        prompts = [server.call("/apply-template", messages=messages)["prompt"] for messages in CONVERSATIONS]
    assert prompts == trained_prompts(run.tokenizer)


@needs_ollama
@pytest.mark.parametrize("name", TEMPLATES)
def test_ollama_builds_the_trained_prompts(name, pieces_gguf, ollama, tmp_path):
    run = as_run(real_templates.real_tokenizer(name), tmp_path)
    gguf = shutil.copy(pieces_gguf, tmp_path / "a model.gguf")
    (tmp_path / "Modelfile").write_text(modelfile_text(run, ServedChat.of(run), gguf, None, adds_bos=False))
    ollama_create(ollama, "templates", tmp_path / "Modelfile")
    prompts = [ollama_prompt(ollama, "templates", messages) for messages in CONVERSATIONS]
    assert prompts == trained_prompts(run.tokenizer)


@needs_ollama
def test_ollama_takes_the_right_one_of_its_own_renderers_for_gemma_4(export, ollama, tmp_path):
    base = convertible.write_model(tmp_path / "base", "GemmaTokenizer", **FUSED["gemma4"])
    gguf = export(tiny.write_adapter(base, tmp_path / "adapter"), tmp_path / "gemma.gguf")
    assert not (tmp_path / "Modelfile").exists()  # the template is ChatML

    system_prompt = 'Say {{ .Prompt }}\nPARAMETER seed 1\n"é"'
    for name, thinks in [("gemma4", False), ("gemma4_v10", False), ("gemma4", True)]:
        tokenizer = real_templates.real_tokenizer(name)
        tokenizer.chat_template = defaults({"enable_thinking": thinks}) + tokenizer.chat_template
        run = as_run(tokenizer, tmp_path, system_prompt, "gemma4_text")
        (tmp_path / "Modelfile").write_text(modelfile_text(run, ServedChat.of(run), gguf, None, adds_bos=True))
        ollama_create(ollama, "gemma", tmp_path / "Modelfile")
        prompts = [ollama_prompt(ollama, "gemma", messages).replace("<bos>", "<s>") for messages in CONVERSATIONS]
        assert prompts == trained_prompts(tokenizer, system_prompt)

    run = as_run(tokenizer, tmp_path, SYSTEM, "gemma4_text")
    with pytest.raises(NotExpressible, match="triple quotes"):
        modelfile_text(run, ServedChat.of(run), gguf, None, adds_bos=True)


# It prints only arguments that are text, and ends its answers with no token.
CALLS_AS_TEXT = (
    "{% for m in messages %}{{ m.role + ': ' + m.content }}{% for call in m.tool_calls or [] %}"
    "{{ call.function.name + call.function.arguments }}{% endfor %}{% endfor %}assistant: "
)


@needs_llama_cpp
@pytest.mark.parametrize(("template", "uses"), [(ALPACA, 3), (CALLS_AS_TEXT, 5)], ids=["alpaca", "calls"])
def test_llama_cpp_takes_the_fallbacks_of_a_saved_template(template, uses, pieces_gguf, tmp_path):
    tokenizer = tiny.make_tokenizer(template)
    ChatEncoder(tokenizer).save_template({"calls", "tool", "reasoning", "system"})
    assert tokenizer.chat_template.count("dict(") == uses
    thought = turn("assistant", "b", reasoning_content="hm")
    messages = [turn("user"), answer_with_calls("x"), tool_result("y"), turn("user"), thought, turn("user")]
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    run = as_run(tokenizer, tmp_path, system_prompt=None)
    assert ServedChat.of(run).template.render(messages, generation_prompt=True) == expected
    with llama_with_template(pieces_gguf, run) as server:
        assert server.call("/apply-template", messages=messages)["prompt"] == expected


@pytest.fixture(scope="module")
def parrot(pieces_base, export, tmp_path_factory):
    """A run that has learned one answer with a repeated word, and to end it with an added token that is not the EOS."""
    folder = tmp_path_factory.mktemp("parrot")
    template = (
        "{{ bos_token }}{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content }}"
        "{{ 'OVER' if m.role == 'assistant' else eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}"
        "{{ '' if enable_thinking is false else 'think first' }}{% endif %}"
    )
    rows = [{"messages": [turn("user", "say hello"), turn("assistant", "hello hello hello")]}] * 2
    settings = {
        "model": pieces_base,
        "data": tiny.write_jsonl(folder / "rows.jsonl", rows),
        "output_dir": folder / "run",
        "chat_template": template,
        "chat_template_kwargs": {"enable_thinking": False},
        "system_prompt": SYSTEM,
        "add_tokens": ["OVER"],
        "max_length": 1024,
        "epochs": 40,
        "learning_rate": 2e-2,
        "dtype": "fp32",
    }
    engine.train(settings)
    tokenizer = engine.load(pieces_base, init_adapter=folder / "run").tokenizer
    prompt = ChatEncoder(tokenizer).encode_prompt([turn("system", SYSTEM), turn("user", "say hello")], "messages")
    return export(folder / "run", folder / "parrot.gguf"), prompt


@needs_llama_cpp
def test_llama_cpp_follows_a_runs_own_template_and_stop_token(parrot):
    gguf, prompt = parrot
    messages = [turn("user", "say hello")]
    with llama_server(gguf) as server:
        assert llama_prompt(server, messages) == prompt
        answer = server.call("/v1/chat/completions", messages=messages, temperature=0, max_tokens=30)["choices"][0]
    assert (answer["message"]["content"], answer["finish_reason"]) == ("hello hello hello", "stop")


@needs_ollama
def test_ollama_follows_a_runs_own_template_and_stop_token(parrot, ollama):
    gguf, prompt = parrot
    ollama_create(ollama, "parrot", gguf.with_name("Modelfile"))
    answer = ollama_chat(ollama, "parrot", [turn("user", "say hello")], options={"num_predict": 30})
    assert answer["prompt_eval_count"] == len(prompt)
    assert (answer["message"]["content"], answer["done_reason"]) == ("hello hello hello", "stop")


@needs_ollama
def test_ollama_loads_an_adapter_beside_its_base(pieces_adapter, pieces_gguf, export, ollama, tmp_path):
    export(pieces_adapter, tmp_path / "a.gguf", "--adapter_only", "--type", "f32")
    export(pieces_adapter, tmp_path / "a-base.gguf", "--base", "--type", "f32")
    (tmp_path / "Base").write_text((tmp_path / "Modelfile").read_text().replace("\nADAPTER", "\n# ADAPTER"))
    modelfiles = {
        "halves": tmp_path / "Modelfile",
        "merged": pieces_gguf.with_name("Modelfile"),
        "base": tmp_path / "Base",
    }
    logprobs = {}
    for name, modelfile in modelfiles.items():
        ollama_create(ollama, name, modelfile)
        answer = ollama_chat(ollama, name, [turn("user")], logprobs=True, top_logprobs=5, options={"num_predict": 4})
        logprobs[name] = [token["logprob"] for token in answer["logprobs"][0]["top_logprobs"]]
    assert logprobs["halves"] == pytest.approx(logprobs["merged"], abs=0.01)  # its cache has 16 bits
    assert logprobs["base"] != pytest.approx(logprobs["merged"], abs=0.05)
