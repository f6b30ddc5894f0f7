import subprocess
from types import SimpleNamespace

import pytest

from engine.cli import export as command
from engine.export.gguf import llama_cpp
from tests.support import convertible, servers, tiny


def _export(folder, out, *flags):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(llama_cpp, "subprocess", SimpleNamespace(run=convertible.run_in_fork, DEVNULL=subprocess.DEVNULL))
        command.run([str(folder), str(out), *map(str, flags)])
    return out


@pytest.fixture(scope="session")
def export():
    """The command. The converter runs in a fork, which saves the seconds that its imports take."""
    return _export


@pytest.fixture(scope="session")
def pieces_base(tmp_path_factory):
    """A Llama whose tokenizer adds BOS and ends with </s>, while its template has no BOS and ends with <|im_end|>."""
    return convertible.write_model(tmp_path_factory.mktemp("pieces"), "LlamaTokenizer")


@pytest.fixture(scope="session")
def pieces_adapter(pieces_base, tmp_path_factory):
    return tiny.write_adapter(pieces_base, tmp_path_factory.mktemp("pieces-adapter"))


@pytest.fixture(scope="session")
def pieces_gguf(pieces_adapter, tmp_path_factory):
    return _export(pieces_adapter, tmp_path_factory.mktemp("pieces-gguf") / "pieces.gguf", "--type", "f32")


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with servers.ollama_server(tmp_path_factory.mktemp("ollama")) as server:
        yield server
