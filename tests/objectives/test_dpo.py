import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file

import engine
from engine.training.model import Model
from tests.support import reference, tiny
from tests.support.layouts import MODES, changes
from tests.support.ranks import run_ranks

WORDS = ["one two", "hello there, say ten", "Paris", "think first and then reply", "a word", "six seven eight nine"]
PAIRS = [{"prompt": "what is " * n, "chosen": WORDS[n % 6], "rejected": WORDS[(n + 1) % 6]} for n in range(1, 8)]
BETA = 0.3
RATE = 0.05


@pytest.fixture(scope="module")
def config(base, adapter, tmp_path_factory):
    data = tiny.write_jsonl(tmp_path_factory.mktemp("dpo") / "pairs.jsonl", PAIRS)
    return {
        "model": base,
        "init_adapter": adapter,
        "data": data,
        "global_batch_size": 3,
        "val_size": 2,
        "shuffle": False,
        "epochs": 2,
        "dpo_beta": BETA,
        "dtype": "fp32",
        "optimizer": "sgd",
        "learning_rate": RATE,
        "lr_scheduler": "constant",
        "max_grad_norm": 0,
    }


def update(config, folder):
    """What the run in `folder` has changed in its adapter."""
    start = load_file(config["init_adapter"] / "adapter_model.safetensors")
    return changes(load_file(folder / "adapter_model.safetensors"), start)


def with_experts(zoo, folder, balancing):
    """The keys of a mixture with adapters on its experts. `balancing` is the coefficient of the routers' loss."""
    base, adapter = zoo("qwen3-moe")
    base = shutil.copytree(base, folder)
    fields = json.loads((base / "config.json").read_text())
    fields |= {"output_router_logits": balancing > 0, "router_aux_loss_coef": balancing}
    (base / "config.json").write_text(json.dumps(fields))
    return {"model": base, "init_adapter": adapter}


@pytest.mark.parametrize("balancing", [None, 0.0, 0.5], ids=["dense", "experts", "balanced-experts"])
def test_losses_rewards_and_gradients_equal_trl(config, zoo, tokenizer, tmp_path, balancing):
    import datasets
    import trl

    if balancing is not None:
        config = config | with_experts(zoo, tmp_path / "base", balancing)
    metrics = engine.train(config | {"output_dir": tmp_path / "ours"})
    model = reference.load(config["model"], config["init_adapter"])
    start = {name: parameter.detach().clone() for name, parameter in reference.parameters(model).items()}
    settings = trl.DPOConfig(
        tmp_path / "trl", beta=BETA, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[]
    )
    # TRL fails to copy an adapter on experts to be the reference, so there it gets a second model.
    second_model = None
    if balancing is not None:
        second_model = reference.load(config["model"], config["init_adapter"]).get_base_model()
    trainer = trl.DPOTrainer(
        model, second_model, args=settings, train_dataset=datasets.Dataset.from_list(PAIRS), processing_class=tokenizer
    )
    theirs = list(trainer.train_dataset)
    for row, pair in zip(theirs, engine.read_examples(config["data"], tokenizer), strict=True):
        for side, example in zip(("chosen_ids", "rejected_ids"), pair, strict=True):
            assert example.input_ids.tolist() == row["prompt_ids"] + row[side]
            assert example.labels.tolist() == [-100] * len(row["prompt_ids"]) + row[side]

    def assert_same_scores(rows, line, prefix=""):
        loss = trainer.compute_loss(model.train(), trainer.data_collator(rows))
        logged = trainer._metrics["train"]
        assert line[f"{prefix}loss"] == pytest.approx(loss.item(), rel=1e-4)
        assert line[f"{prefix}reward_margin"] == pytest.approx(logged["rewards/margins"][-1], rel=1e-4, abs=1e-5)
        assert line[f"{prefix}reward_accuracy"] == pytest.approx(logged["rewards/accuracies"][-1])
        return loss

    trained = {name: parameter for name, parameter in reference.parameters(model).items() if name in start}
    optimizer = torch.optim.SGD(trained.values(), RATE)
    for line, rows in zip(metrics, [theirs[:3], theirs[3:5]] * 2, strict=True):
        optimizer.zero_grad()
        assert_same_scores(rows, line).backward()
        norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in trained.values()])
        assert line["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
        optimizer.step()
    trainer.aux_loss_enabled = False  # our held-out loss leaves the balancing loss out
    assert_same_scores(theirs[5:], metrics[-1], "eval_")
    reference.assert_same(update(config, tmp_path / "ours"), changes(trained, start))


def test_the_base_as_the_reference(config, tokenizer, tmp_path):
    first = engine.train(config | {"dpo_reference": "base", "max_steps": 1, "output_dir": tmp_path})[0]
    model = reference.load(config["model"], config["init_adapter"])

    def preferences():
        pairs = engine.read_examples(config["data"], tokenizer)[:3]
        sums = torch.tensor([[reference.logprobs(model, side).sum().item() for side in pair] for pair in pairs])
        return sums[:, 0] - sums[:, 1]

    with model.disable_adapter():
        of_base = preferences()
    expected = -torch.nn.functional.logsigmoid(BETA * (preferences() - of_base)).mean().item()
    assert first["loss"] == pytest.approx(expected, rel=1e-4)


def train_both(config, folder):
    """The metrics of an unquantized run, followed by those of a run in NF4."""
    lines = []
    for kind in ("none", "nf4"):
        lines += engine.train(config | {"quantize": kind, "output_dir": folder / kind})
    return lines


@pytest.fixture(scope="module")
def one_process(config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    return folder, train_both(config, folder)


LAYOUTS = {mode: {"parallel": mode} for mode in MODES}
LAYOUTS["shared-rows-fsdp"] = {"parallel": "fsdp", "context_parallel": 2}
LAYOUTS["shared-rows-streamed"] = {"offload_weights": "all", "context_parallel": 2}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_mode_equals_one_process(config, one_process, layout, tmp_path):
    folder, expected = one_process
    for lines in run_ranks(2, train_both, config | LAYOUTS[layout] | {"micro_batch_tokens": 30}, tmp_path):
        for line, expected_line in zip(lines, expected, strict=True):
            for key in expected_line.keys() - {"tokens_per_second", "peak_memory_gib"}:
                assert line[key] == pytest.approx(expected_line[key], rel=1e-4, abs=1e-6), key
    for kind in ("none", "nf4"):
        reference.assert_same(update(config, tmp_path / kind), update(config, folder / kind))


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_from_an_sft_adapter_the_reference_stays_the_starting_model(
    config, zoo, name, tokenizer, tmp_path, monkeypatch
):
    base, adapter = zoo(name)
    scored = []
    logprobs = Model.logprobs

    def recording_logprobs(model, batch):
        scored.extend(batch)
        return logprobs(model, batch)

    monkeypatch.setattr(Model, "logprobs", recording_logprobs)
    config = config | {
        "model": base,
        "init_adapter": adapter,
        "global_batch_size": 7,
        "val_size": 0,
        "lora_dropout": 0.1,
    }
    first, _, third = engine.train(config | {"output_dir": tmp_path / "three", "epochs": 3})
    assert first["loss"] == pytest.approx(math.log(2), rel=1e-7)
    assert len(scored) == len(PAIRS), "the reference is computed once"
    engine.train(config | {"output_dir": tmp_path / "two"})

    def preferences(folder):
        model = reference.load(base, folder)
        pairs = engine.read_examples(config["data"], tokenizer)
        return torch.stack([reference.logprobs(model, a).sum() - reference.logprobs(model, b).sum() for a, b in pairs])

    margins = BETA * (preferences(tmp_path / "two") - preferences(adapter))
    assert third["loss"] == pytest.approx(-torch.nn.functional.logsigmoid(margins).mean().item(), rel=1e-4)
    assert third["loss"] < first["loss"] - 0.02
    written = [json.loads(line) for line in (tmp_path / "three/metrics.jsonl").read_text().splitlines()]
    assert written[2]["reward_accuracy"] == third["reward_accuracy"] == (margins > 0).double().mean().item()


def test_the_progress_line_the_report_and_the_model_card_show_its_own_metrics_and_name(config, tmp_path, said):
    last = engine.train(config | {"output_dir": tmp_path, "max_steps": 2})[-1]
    assert f"GiB  margin {last['reward_margin']:.3f}  accuracy {last['reward_accuracy']:.0%}  " in said.text
    report = (tmp_path / "report.html").read_text()
    assert '<div id="loss"></div><div id="reward"></div>' in report
    assert '"name": "validation"' in report.partition('"reward": {')[2].partition('"layout"')[0]
    assert "| Objective | DPO |" in (tmp_path / "README.md").read_text()


def test_sft_on_pairs_takes_the_chosen_rows(config, tokenizer, tmp_path):
    line = engine.train(config | {"output_dir": tmp_path, "objective": "sft", "max_steps": 1})[0]
    chosen = [pair[0] for pair in engine.read_examples(config["data"], tokenizer)[:3]]
    assert line["loss"] == pytest.approx(
        reference.loss(reference.load(config["model"], config["init_adapter"]), chosen).item()
    )


@pytest.mark.parametrize(
    ("rows", "keys", "message"),
    [
        ([{"text": "one two"}], {"objective": "dpo"}, "row 1: it has no chosen and rejected, but objective is dpo"),
        ([PAIRS[0], {"text": "one two"}], {}, "row 2: it has no chosen and rejected, but .*row 1 is a preference pair"),
        (PAIRS, {"train_on_inputs": True}, "DPO compares only the answers"),
    ],
)
def test_refusals(base, rows, keys, message, tmp_path):
    with pytest.raises(engine.InputError, match=message):
        engine.train({"model": base, "data": tiny.write_jsonl(tmp_path / "rows", rows), "output_dir": tmp_path, **keys})
