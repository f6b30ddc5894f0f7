"""Rules of docs/design.md that import-linter cannot check."""

import ast
import re
from collections import Counter
from pathlib import Path

import pytest

import engine
from engine.families.registry import FAMILIES
from engine.parallel.modes.registry import MODES

ENGINE = Path(engine.__file__).parent
FILES = {path.relative_to(ENGINE).as_posix(): ast.parse(path.read_bytes()) for path in ENGINE.rglob("*.py")}
_STEMS = {re.match("[a-z]+", name)[0] for name in FAMILIES} | {"mixtral", "falcon", "mamba", "gpt"}
FAMILY_NAME = re.compile(
    rf"(?<![a-z])({'|'.join(_STEMS)})(?![a-z]|[-_ ]?factory|[-_. ]?cpp|-quantize|-server)", re.IGNORECASE
)
# These list the values that other tools' configs have, some of which are named after a family.
VALUES_OF_OTHER_TOOLS = ("chat/choice.py", "config/other_tools/", "export/gguf/renderers.py")
# A role in ShareGPT's rows, and an argument of transformers' tokenizers.
NOT_FAMILIES = ("gpt", "mistral_format")


def words_of_code(tree):
    """Names and strings. Comments and docstrings may give examples."""
    docstrings = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if id(node) not in docstrings:
            for _, value in ast.iter_fields(node):
                if isinstance(value, str):
                    yield re.sub("(?<=[a-z])(?=[A-Z])", " ", value)


def test_only_families_names_a_family():
    found = [
        (file, word)
        for file, tree in FILES.items()
        if not file.startswith(("families/", *VALUES_OF_OTHER_TOOLS))
        for word in words_of_code(tree)
        if FAMILY_NAME.search(word) and word not in NOT_FAMILIES
    ]
    assert found == []


def test_only_parallel_asks_which_mode_is_on():
    found = [
        (file, node.lineno)
        for file, tree in FILES.items()
        if not file.startswith("parallel/")
        for node in ast.walk(tree)
        if isinstance(node, ast.Compare | ast.Call) and _asks_for_a_mode(node)
    ]
    assert found == []


def _asks_for_a_mode(node):
    if isinstance(node, ast.Compare):
        return not MODES.keys().isdisjoint(words_of_code(node))
    is_check = ast.unparse(node.func).endswith(("isinstance", "startswith"))
    return is_check and not {"zero", *(mode.__name__ for mode in MODES.values())}.isdisjoint(words_of_code(node))


@pytest.mark.parametrize(("folder", "files"), Counter(str(Path(file).parent) for file in FILES).most_common(1))
def test_no_folder_is_crowded(folder, files):
    assert files < 18, folder
