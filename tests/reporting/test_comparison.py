import html
import math
import re

import pytest

from engine.reporting.comparison import write_comparison
from engine.reporting.ranking import ComparedRun
from tests.reporting.test_report import ATTACK, BROWSER, in_browser


def run(name, scores, result_step=4, status="finished", metric="loss", training=1.0, held_out=""):
    """Four steps. `scores` are those of steps 2 and 4, and before training it is 3."""
    history = [{"step": step, "loss": 0.5, metric: training, "grad_norm": 1.0} for step in range(1, 5)]
    for line, score in zip(history[1::2], scores, strict=False):
        history[0][f"initial_eval_{metric}"] = 3.0
        line[f"eval_{metric}"] = score
    return ComparedRun(name, {"key": name}, history, result_step, status, held_out)


def cells(text, column):
    return [re.split(" {2,}", line)[column] for line in text.splitlines()[1:] if "  " in line]


def test_the_order_is_by_the_results_score_with_diverged_runs_last(tmp_path):
    runs = [
        run("diverged", [0.1, math.nan], None, "diverged at step 4"),
        ComparedRun("waiting", {"key": "waiting"}, [], None, "not started"),
        run("stopped", [0.2], None, "stopped"),
        run("last", [0.3, 2.0]),
        run("kept-best", [1.5, 9.0], result_step=2),
    ]
    text = write_comparison(tmp_path, runs)
    assert cells(text, 1) == ["kept-best", "last", "stopped", "waiting", "diverged"]
    assert cells(text, 0) == ["1", "2", "-", "-", "-"]
    assert cells(text, 2) == ["1.5000", "2.0000", "0.2000", "-", "-"]
    assert "validation loss of each run's result, lowest first. Before training it was 3.0000." in text
    assert text.endswith(f"The best result is in {tmp_path}/kept-best")


def test_a_higher_reward_is_better(tmp_path):
    text = write_comparison(tmp_path, [run("a", [9, 1], metric="reward"), run("b", [0, 2], metric="reward")])
    assert cells(text, 1) == ["b", "a"]
    assert "No result is better than the model that it started from" in text


def test_without_held_out_rows_it_says_what_it_goes_by(tmp_path):
    text = write_comparison(tmp_path, [run("a", [], training=2.0), run("b", [], training=1.0)])
    assert cells(text, 1) == ["b", "a"]
    assert "Ordered by the mean training loss" in text
    assert "There is no validation set" in text


def test_scores_on_different_rows_are_not_ordered_together(tmp_path):
    scores = {"x1": 2.5, "y1": 2.2, "x2": 2.0, "y2": 1.0}
    text = write_comparison(tmp_path, [run(name, [3, score], held_out=name[0]) for name, score in scores.items()])
    assert cells(text, 1) == ["x2", "x1", "y2", "y1"]
    assert cells(text, 0) == ["1", "2", "1", "2"]
    assert "set eval_data" in text
    assert "The best" not in text


@pytest.mark.skipif(not BROWSER, reason="needs Chromium or Chrome")
def test_in_a_browser(tmp_path):
    (tmp_path / "a=1,b").mkdir()
    (tmp_path / "a=1,b/report.html").touch()
    write_comparison(tmp_path, [run(ATTACK, [2, 1]), run("a=1,b", [1e9, math.inf], None, "diverged at step 4")])
    title, body = in_browser(tmp_path / "report.html", tmp_path)
    assert title == f"{tmp_path.name}: lorafleet"
    assert f"<td>{html.escape(ATTACK, quote=False)}</td>" in body
    assert 'href="./a%3D1%2Cb/report.html"' in body
    assert re.findall(r'<div id="(\w+)" class="js-plotly-plot"', body) == ["eval_loss", "loss", "grad_norm"]
    assert body.count('class="trace scatter') == 3 * 2
