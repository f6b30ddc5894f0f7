import html
import re
import shutil
import subprocess

import pytest
from huggingface_hub import ModelCard
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import engine
from engine.reporting import report, trackers
from engine.runs import checkpoints
from tests.support import tiny
from tests.support.ranks import run_ranks

ATTACK = "</pre></script><script>document.title='taken'</script><img src=x onerror=\"document.title='taken'\">"
BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


@pytest.fixture
def config(short_base, tmp_path):
    data = tiny.write_jsonl(tmp_path / "<b>rows.jsonl", [{"question": "q", "answer": ATTACK, ATTACK: 1}] * 8)
    keys = {"global_batch_size": 2, "val_size": 2, "eval_steps": 2, "report_project": ATTACK, "report_rows": 5}
    return {"model": short_base, "data": data, "output_dir": tmp_path / "out", **keys}


def in_browser(path, tmp_path):
    """The title and the body, after the scripts have run."""
    switches = "headless no-sandbox disable-gpu disable-background-networking disable-component-update disable-sync"
    command = [BROWSER, *(f"--{switch}" for switch in switches.split()), "--no-first-run", "--dump-dom"]
    command += [f"--user-data-dir={tmp_path / 'profile'}", "--host-resolver-rules=MAP * ~NOTFOUND"]
    page = subprocess.run([*command, path.as_uri()], capture_output=True, text=True).stdout
    return re.search("<title>(.*?)</title>", page)[1], page[page.index("<body") : page.index("<script")]


@pytest.mark.skipif(not BROWSER, reason="needs Chromium or Chrome")
def test_the_report_in_a_browser(config, tmp_path):
    run_ranks(2, engine.train, config)
    title, body = in_browser(tmp_path / "out/report.html", tmp_path)
    assert title == "out: lorafleet"
    plots = dict(re.findall(r'(?s)<div id="(\w+)" class="js-plotly-plot"(.*?)(?=<div id="\w+" class="js-|<h2)', body))
    points = {name: len(re.findall('class="point"', drawn)) for name, drawn in plots.items()}
    steps_and_checkpoint = dict.fromkeys(("learning_rate", "grad_norm", "speed"), 3 + 1)
    # The loss also has three held-out scores, and the mark of the best.
    assert points == {"loss": 3 + 1 + 3 + 1, **steps_and_checkpoint, "memory": 2 * 2, "lengths": 1}
    assert f"<mark>{html.escape(ATTACK, quote=False)}&lt;|im_end|&gt;</mark>" in body
    assert not re.search("<img|<b>", body)
    assert body.index("Step 3 of 3, finished") < body.index("before training") < body.index("js-plotly-plot")
    assert "Answers before and after" in body
    assert "Worst validation rows" in body
    assert "ddp, " in body


def test_the_report_is_rewritten_as_the_run_goes(config, monkeypatch):
    seen = []
    replace_own = report.replace_own

    def replace_and_read(path, page):
        replace_own(path, page)
        seen.append(path.read_text())

    monkeypatch.setattr(report, "_SECONDS_BETWEEN_WRITES", 0)
    monkeypatch.setattr(report, "replace_own", replace_and_read)
    engine.train(config | {"report_rows": 0})
    statuses = [re.search(r"Step (\d) of 3, ([a-z ]+)", page).groups() for page in seen]
    assert statuses == [("1", "not finished"), ("2", "not finished"), ("3", "not finished"), ("3", "finished")]


def test_the_time_is_that_of_all_starts(config, tmp_path):
    config |= {"report_rows": 0}
    engine.train(config | {"max_steps": 1})
    checkpoints.amend(checkpoints.verify(tmp_path / "out/checkpoint-1"), {"seconds": 7200})
    engine.train(config | {"max_steps": 2})
    assert re.search(">2 h [01] min<", (tmp_path / "out/report.html").read_text())
    assert checkpoints.verify(tmp_path / "out/checkpoint-2").record["seconds"] > 7200


def test_the_model_card(config, tmp_path):
    history = engine.train(config)
    model_card = ModelCard.load(tmp_path / "out/README.md")
    assert model_card.data.library_name == "peft"
    assert f"| Validation loss | {history[-1]['eval_loss']:.4f} |" in model_card.text
    assert "| Data | &#60;b&#62;rows.jsonl |" in model_card.text


def test_what_is_passed_on_with_the_adapter_has_no_rows_and_no_paths(short_base, short_adapter, tmp_path, monkeypatch):
    (tmp_path / "secret").mkdir()
    monkeypatch.chdir(tmp_path)
    shutil.copytree(short_base, "secret/base")
    rows = [{"question": "q", "answer": answer} for answer in ("confidential", "")]
    config = {"model": "secret/base", "init_adapter": short_adapter, "cache_dir": tmp_path / "secret/cache"}
    config |= {"data": tiny.write_jsonl(tmp_path / "secret/rows.jsonl", rows), "output_dir": "secret/out"}
    config |= {"system_prompt": "Be discreet."}
    engine.train(config)
    for name in ("report.html", "README.md"):
        text = (tmp_path / "secret/out" / name).read_text().partition("<script")[0]
        assert "rows.jsonl" in text
        assert not re.search(f"confidential|secret|{tmp_path.parent}", text)
    assert "discreet" not in (tmp_path / "secret/out/report.html").read_text()
    engine.train(config | {"output_dir": "shown", "report_rows": 1})
    text = (tmp_path / "shown/report.html").read_text().partition("<script")[0]
    assert "<mark>confidential" in text
    assert not re.search(f"secret|{tmp_path.parent}", text)
    engine.train(config | {"output_dir": "shown", "report_rows": 0})
    assert "confidential" not in (tmp_path / "shown/report.html").read_text()


def test_the_users_own_files_stay(config, tmp_path, said):
    (tmp_path / "out").mkdir()
    mine = [tmp_path / "out" / name for name in ("README.md", "report.html")]
    for path in mine:
        path.write_text("mine")
    engine.train(config)
    assert [path.read_text() for path in mine] == ["mine"] * 2
    assert said.text.count("is not ours to replace") == 2


def train_twice(config):
    engine.train(config | {"max_steps": 2})
    return engine.train(config | {"max_steps": 4})


def test_tensorboard_gets_every_step_once(config, tmp_path):
    history = run_ranks(2, train_twice, config | {"report_to": "tensorboard"})[0]
    events = EventAccumulator(str(tmp_path / "out/tensorboard")).Reload()
    for key in ("loss", "eval_loss", "learning_rate"):
        expected = [(line["step"], pytest.approx(line[key])) for line in history if key in line]
        if key == "eval_loss":
            expected.insert(0, (0, pytest.approx(history[0]["initial_eval_loss"])))
        assert [(event.step, event.value) for event in events.Scalars(key)] == expected


def test_a_missing_tracker_is_refused_before_the_run(config, monkeypatch, tmp_path):
    monkeypatch.setattr(trackers, "find_spec", lambda name: None)
    with pytest.raises(engine.InputError, match="pip install wandb"):
        engine.train(config | {"report_to": "wandb"})
    assert not (tmp_path / "out").exists()
