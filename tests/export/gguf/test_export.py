"""What `lorafleet export` refuses, and what it does to the files around its output."""

import os
import shutil
from types import SimpleNamespace

import pytest

import engine
from engine.errors import InputError
from engine.export import merge
from engine.export.gguf import llama_cpp
from engine.export.gguf.chat import ServedChat
from engine.export.gguf.modelfile import modelfile_text
from tests.support import tiny
from tests.support.servers import needs_llama_cpp


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out/model.gguf"


@pytest.fixture
def refused(export, out, monkeypatch):
    """Checks that the refusal comes before any weights are written, and leaves nothing behind."""
    monkeypatch.setattr(merge, "write_weights", lambda *_: pytest.fail("the merge has started"))

    def check(message, folder, *flags, to=out):
        before = os.listdir(out.parent)
        with pytest.raises(InputError, match=message) as caught:
            export(folder, to, *flags)
        assert os.listdir(out.parent) == before
        return str(caught.value)

    return check


def test_bad_requests(adapter, refused, out, tmp_path):
    refused("--type: got 'q4'", adapter, "--type", "q4")
    refused("an adapter cannot be q4_k_m", adapter, "--adapter_only", "--type", "Q4_K_M")
    refused("Export twice", adapter, "--adapter_only", "--base")
    refused("does not end in .gguf", adapter, to=out.parent)
    refused("a Modelfile cannot hold", adapter, to=out.with_name("a\nSYSTEM b.gguf"))
    refused("has no convert_hf_to_gguf.py", adapter, "--llama_cpp", tmp_path)
    out.write_text("mine")
    refused("exists already", adapter)
    assert out.read_text() == "mine"


def test_missing_programs_come_with_the_command_that_gets_them(adapter, refused, tmp_path, monkeypatch):
    monkeypatch.setattr(llama_cpp, "DEFAULT_FOLDER", tmp_path / "a folder")
    monkeypatch.setenv("PATH", "")
    # `make llama-cpp` runs the command for both.
    assert refused("converter and quantizer", adapter, "--type", "q4_0").endswith(llama_cpp.install_command(True, True))
    message = refused("llama.cpp's converter\\.", adapter)
    assert f"-d '{tmp_path}/a folder' && tar" in message
    assert "micromamba" not in message
    assert not (tmp_path / "a folder").exists()


@needs_llama_cpp
def test_what_an_adapters_file_cannot_hold(base, tied_base, zoo, refused, tmp_path):
    engine.load(base, add_tokens=["<new>"]).save_adapter(tmp_path / "rows")
    refused("--adapter_only: .*embedding rows.* export the merged model", tmp_path / "rows", "--adapter_only")
    refused("--base: .*embedding rows", tmp_path / "rows", "--base")
    engine.load(tied_base, lora=engine.Lora(target_modules=["lm_head"])).save_adapter(tmp_path / "tied")
    refused("are tied", tmp_path / "tied", "--adapter_only")
    refused("generic path", zoo("gpt2")[1], "--adapter_only")


@needs_llama_cpp
def test_what_the_converter_or_the_disk_cannot_take(adapter, pieces_adapter, refused, monkeypatch):
    refused("llama.cpp cannot convert .*pre-tokenizer was not recognized.* `lorafleet merge`", adapter)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100_000))
    refused("GiB free, but the export needs", pieces_adapter)


@needs_llama_cpp
def test_an_interrupted_export_leaves_nothing(pieces_adapter, export, out, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(llama_cpp.LlamaCpp, "quantize", interrupt)
    with pytest.raises(KeyboardInterrupt):
        export(pieces_adapter, out, "--type", "q4_0")
    assert os.listdir(out.parent) == []


@needs_llama_cpp
def test_only_its_own_modelfile_is_replaced(pieces_base, pieces_adapter, export, out, said):
    out.with_name("Modelfile").write_text("FROM mine")
    left_by_a_killed_export = out.with_name(".partial-export-model.gguf") / "model/model"
    left_by_a_killed_export.mkdir(parents=True)
    for _ in range(2):
        out.unlink(missing_ok=True)
        export(pieces_adapter, out)
        assert sorted(os.listdir(out.parent)) == ["Modelfile", "model.Modelfile", "model.gguf"]
    assert out.with_name("Modelfile").read_text() == "FROM mine"
    assert f"ollama create model -f {out.with_suffix('.Modelfile')}" in said.text
    for path in out.parent.iterdir():
        assert str(pieces_base.parent).encode() not in path.read_bytes()

    out.unlink()
    out.with_suffix(".Modelfile").write_text("FROM mine too")
    with pytest.raises(InputError, match="exist already"):
        export(pieces_adapter, out)


def modelfile_with(max_length, folder):
    (folder / "lorafleet.yaml").write_text(f"max_length: {max_length}")
    definition = SimpleNamespace(spec=SimpleNamespace(positions=16384), config=SimpleNamespace(model_type="llama"))
    run = SimpleNamespace(folder=folder / "checkpoint-3", definition=definition)
    return modelfile_text(run, ServedChat(None, [], False), folder / "a.gguf", None, adds_bos=False)


@pytest.mark.parametrize(("max_length", "context"), [(128, 4096), (9000, 9000), (50_000, 16384)])
def test_ollamas_context_has_room_for_the_longest_row(max_length, context, tmp_path):
    assert f"PARAMETER num_ctx {context}\n" in modelfile_with(max_length, tmp_path)


@pytest.mark.parametrize("max_length", ["[9000", "long", "-9000"])
def test_a_damaged_config_does_not_shorten_ollamas_context(max_length, tmp_path):
    with pytest.raises(InputError, match=r"lorafleet\.yaml"):
        modelfile_with(max_length, tmp_path)


@needs_llama_cpp
def test_a_template_that_ollama_cannot_follow_gets_no_modelfile(pieces_adapter, pieces_base, export, out, said):
    model = engine.load(pieces_base, init_adapter=pieces_adapter)
    model.tokenizer.chat_template = tiny.CHATML.replace("m.role", "m.role + loop.index | string")
    model.save_adapter(out.parent / "run")
    export(out.parent / "run", out)
    assert sorted(os.listdir(out.parent)) == ["model.gguf", "run"]
    assert "No Modelfile is written" in said.text
