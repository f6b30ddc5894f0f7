"""The built-in reward, and loading and calling the user's own."""

import sys

import pytest

import engine
from engine.chat.encoder import ChatEncoder
from engine.objectives.rewards import Answer, Call, exact_match, load_rewards

ANSWERS = [Answer(f"row {number}", "ask", "1", [number], "1", None, {"want": number}) for number in (1, 0)]


def score(tmp_path, source):
    (tmp_path / "mine.py").write_text(source)
    (reward,) = load_rewards([f"{tmp_path}/mine.py:reward"])
    return reward.score(ANSWERS, Call())


@pytest.mark.parametrize(
    ("text", "expected", "value"),
    [
        (" a b\n", "a b", 1),
        ("a  b", "a b", 0),
        ("A", "a", 0),
        ("a.", "a", 0),
        ("<think>b</think>\n\na", "<think>c</think>a", 1),
        ("b</think>a", "a", 1),
        ("<think>a", "a", 0),
    ],
)
def test_exact_match(tokenizer, text, expected, value):
    final_text = ChatEncoder(tokenizer).final_text
    assert exact_match([Answer("row 1", "ask", text, [], final_text(text), final_text(expected), {})]) == [value]


@pytest.mark.parametrize(
    "source",
    [
        "def reward(prompts, completions, completion_ids, want, trainer_state, log_metric, **others):\n"
        "    log_metric('a', 1)\n"
        "    assert (prompts, completions, completion_ids) == (['ask'] * 2, ['1'] * 2, [[1], [0]])\n"
        "    return want",
        "async def reward(completions, want): return [int(text) == each for text, each in zip(completions, want)]",
        "import torch\ndef reward(want): return torch.tensor(want)",
        "from reward_neighbour import same\ndef reward(want): return same(want)",
    ],
)
def test_functions_are_called_as_trl_calls_them(tmp_path, monkeypatch, source):
    monkeypatch.setattr("sys.path", list(sys.path))
    (tmp_path / "reward_neighbour.py").write_text("same = list")
    assert score(tmp_path, source) == [1, 0]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def rewards(): pass", "has no function reward. Did you mean 'rewards'"),
        ("\nimport no_such_module", "raised ModuleNotFoundError in line 2"),
        ("def reward(want): return [1 / each for each in want]", "ZeroDivisionError in line 1 .* first for row 0"),
        ("def reward(solution): pass", "missing 1 required .* 'solution'"),
        ("def reward(): return [1]", "returned 1 values for the 2 answers to row 1"),
        ("def reward(): return 1", "returned a int for the 2 answers"),
        ("def reward(): return [1, float('nan')]", "mine.py:reward returned nan for row 0"),
        ("def reward(): return ['1', '0']", "returned '1' for row 1"),
    ],
)
def test_a_failing_function_is_named(tmp_path, source, message):
    with pytest.raises(engine.InputError, match=message):
        score(tmp_path, source)
