"""ORPO, SimPO and KTO: against TRL's trainers, on several ranks, and across a stop."""

import json
import math
from typing import NamedTuple

import pytest
import torch

import engine
from engine.cli import data as data_command
from engine.config.result_settings import EvalSettings
from engine.config.schema import RunSettings
from engine.data.example import Example
from engine.export.evaluate import evaluate
from engine.objectives import orpo
from engine.objectives.registry import OBJECTIVES
from tests.objectives.test_dpo import PAIRS, RATE, WORDS, update
from tests.support import reference, runs, tiny
from tests.support.layouts import changes
from tests.support.ranks import run_ranks
from tests.support.rows import answer, user

# Two rows are the same, but have other neighbours. The long answer makes a mismatched row that is over max_length.
RATED = [
    {"prompt": "what is " * n, "completion": WORDS[word], "label": is_good}
    for n, word, is_good in [
        (1, 3, True),
        (8, 2, True),
        (2, 5, False),
        (1, 3, True),
        (3, 1, True),
        (4, 0, False),
        (2, 4, True),
        (5, 1, False),
        (6, 0, True),
    ]
]
# Mostly bad answers, which lower the mismatched rows' log-probabilities too.
CHATS = [
    {"prompt": [user(row["prompt"])], "completion": [answer(row["completion"])], "label": not row["label"]}
    for row in RATED
]
# TRL would also score a line break after the token that ends an answer.
TEMPLATE = tiny.CHATML.replace("<|im_end|>\\n", "<|im_end|>")
KTO_KEYS = {"objective": "kto", "kto_beta": 0.3, "kto_desirable_weight": 1.5, "kto_undesirable_weight": 0.7}


class Case(NamedTuple):
    rows: list
    keys: dict


CASES = {
    "orpo": Case(PAIRS, {"objective": "orpo", "orpo_beta": 0.7}),
    "simpo": Case(PAIRS, {"objective": "simpo", "simpo_beta": 1.5, "simpo_gamma": 0.8}),
    "simpo-with-sft": Case(PAIRS, {"objective": "simpo", "simpo_beta": 1.5, "simpo_sft_weight": 0.6}),
    "kto": Case(RATED, KTO_KEYS | {"max_length": 30}),
    "kto-of-chats": Case(CHATS, KTO_KEYS | {"chat_template": TEMPLATE}),
    "kto-of-pairs": Case(PAIRS, KTO_KEYS),
}


@pytest.fixture(scope="module")
def configs(base, adapter, tmp_path_factory):
    folder = tmp_path_factory.mktemp("preference")
    common = {
        "model": base,
        "init_adapter": adapter,
        "global_batch_size": 3,
        "val_size": 2,
        "shuffle": False,
        "epochs": 2,
        "dtype": "fp32",
        "optimizer": "sgd",
        "learning_rate": RATE,
        "lr_scheduler": "constant",
        "max_grad_norm": 0,
        "lora_dropout": 0.1,
    }
    return {
        name: common | case.keys | {"data": tiny.write_jsonl(folder / f"{name}.jsonl", case.rows)}
        for name, case in CASES.items()
    }


def trl_trainer(config, model, tokenizer, rows, folder):
    import datasets
    import trl
    from trl.experimental import cpo, orpo

    common = {
        "output_dir": folder,
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "report_to": [],
        "max_length": config.get("max_length", 2048),
        "remove_unused_columns": False,
    }
    if config["objective"] == "orpo":
        trainer_class = orpo.ORPOTrainer
        settings = orpo.ORPOConfig(beta=config["orpo_beta"], **common)
    elif config["objective"] == "simpo":
        trainer_class = cpo.CPOTrainer
        weights = {"cpo_alpha": config.get("simpo_sft_weight", 0), "simpo_gamma": config.get("simpo_gamma", 0.5)}
        settings = cpo.CPOConfig(loss_type="simpo", beta=config["simpo_beta"], **weights, **common)
    else:
        trainer_class = trl.KTOTrainer
        weights = {key: config[f"kto_{key}"] for key in ("beta", "desirable_weight", "undesirable_weight")}
        settings = trl.KTOConfig(per_device_train_batch_size=64, **weights, **common)
    return trainer_class(
        model, args=settings, train_dataset=datasets.Dataset.from_list(rows), processing_class=tokenizer
    )


def trl_scores(trainer, rows, first):
    """TRL's loss and metrics for a batch of the data's rows, which starts at the row `first`."""
    import datasets
    import trl

    model = trainer.model.train()
    if isinstance(trainer, trl.KTOTrainer):
        # It shuffles the rows that it trains on, but prepares others in the same way and in their order.
        batch = trainer._prepare_dataset(datasets.Dataset.from_list(rows), trainer.processing_class, trainer.args, "")
        loss = trainer.compute_loss(model, trainer.data_collator(list(batch)))
        return loss, {"kl": trainer._metrics["train"]["kl"][-1]}
    batch = list(trainer.train_dataset)[first : first + len(rows)]
    loss = trainer.compute_loss(model, trainer.data_collator(batch))
    logged = trainer._stored_metrics["train"]
    return loss, {"reward_margin": logged["rewards/margins"][-1], "reward_accuracy": logged["rewards/accuracies"][-1]}


@pytest.mark.parametrize("name", CASES)
def test_losses_metrics_and_gradients_equal_trl(configs, name, tmp_path):
    config = configs[name]
    rows = CASES[name].rows
    metrics = engine.train(config | {"output_dir": tmp_path / "ours"})
    model = reference.load(config["model"], config["init_adapter"])
    trained = reference.parameters(model)
    start = {key: parameter.detach().clone() for key, parameter in trained.items()}
    trainer = trl_trainer(config, model, tiny.make_tokenizer(TEMPLATE), rows, tmp_path / "trl")
    held_out = len(rows) - config["val_size"]

    def assert_same_scores(first, end, line, prefix=""):
        loss, others = trl_scores(trainer, rows[first:end], first)
        assert line[f"{prefix}loss"] == pytest.approx(loss.item(), rel=1e-4)
        for key, value in others.items():
            assert line[prefix + key] == pytest.approx(value, rel=1e-4, abs=1e-5), key
        return loss

    optimizer = torch.optim.SGD(trained.values(), RATE)
    for line, first in zip(metrics, [*range(0, held_out, 3)] * 2, strict=True):
        optimizer.zero_grad()
        assert_same_scores(first, min(first + 3, held_out), line).backward()
        norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in trained.values()])
        assert line["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
        optimizer.step()
    assert_same_scores(held_out, len(rows), metrics[-1], "eval_")
    reference.assert_same(update(config, tmp_path / "ours"), changes(trained, start))
    if name == "kto":
        assert all(line["kl"] > 0 for line in metrics[1:]), "the baseline counts"
    if name == "kto-of-chats":
        assert any(line["kl"] == 0 for line in metrics[1:]), "the baseline is clamped"


def train_all(configs, layout, folder):
    return {name: engine.train(config | layout | {"output_dir": folder / name}) for name, config in configs.items()}


@pytest.fixture(scope="module")
def shuffled(configs, tmp_path_factory):
    """The configs of runs whose epochs have different batches, their folder, and their metrics in one process."""
    configs = {name: configs[name] | {"shuffle": True, "save_steps": 1, "seed": 1} for name in ("orpo", "simpo", "kto")}
    configs = {name: config | {"save_total_limit": 9} for name, config in configs.items()}
    folder = tmp_path_factory.mktemp("alone")
    metrics = train_all(configs, {}, folder)
    assert any(line["kl"] > 0 for line in metrics["kto"][3:])
    return configs, folder, metrics


@pytest.mark.parametrize("mode", ["fsdp", "pipeline"])
def test_several_ranks_equal_one_process(shuffled, mode, tmp_path):
    configs, folder, expected = shuffled
    layout = {"parallel": mode, "micro_batch_tokens": 30, "save_steps": 9}
    for metrics in run_ranks(2, train_all, configs, layout, tmp_path):
        for name in configs:
            for line, expected_line in zip(metrics[name], expected[name], strict=True):
                for key in expected_line.keys() - {"tokens_per_second", "peak_memory_gib"}:
                    assert line[key] == pytest.approx(expected_line[key], rel=1e-4, abs=1e-5), (name, key)
    for name, config in configs.items():
        reference.assert_same(update(config, tmp_path / name), update(config, folder / name))


@pytest.mark.parametrize("name", ["orpo", "simpo", "kto"])
def test_a_resumed_run_has_the_same_result(shuffled, name, tmp_path):
    configs, folder, _ = shuffled
    engine.train(configs[name] | {"output_dir": tmp_path, "resume": folder / name / "checkpoint-3"})
    assert runs.metrics_of(tmp_path) == runs.metrics_of(folder / name)
    reference.assert_same(runs.adapter_of(tmp_path), runs.adapter_of(folder / name), tolerance=0)


def test_kto_goes_on_to_rows_that_its_checkpoint_has_not_scored(shuffled, tmp_path):
    configs, folder, _ = shuffled
    for steps in (1, 6):
        engine.train(configs["kto"] | {"output_dir": tmp_path, "max_steps": steps})
    reference.assert_same(update(configs["kto"], tmp_path), update(configs["kto"], folder / "kto"))


@pytest.mark.parametrize("name", ["orpo", "simpo", "kto-of-pairs"])
def test_the_default_learning_rate_the_report_and_the_model_card(configs, name, tmp_path):
    config = {key: value for key, value in configs[name].items() if key != "learning_rate"}
    (line,) = engine.train(config | {"output_dir": tmp_path, "max_steps": 1, "report_rows": 1, "val_size": 1})
    objective = OBJECTIVES[config["objective"]]
    assert line["learning_rate"] == objective.learning_rate < RunSettings.model_fields["learning_rate"].default
    assert f"| Objective | {objective.title} |" in (tmp_path / "README.md").read_text()
    report = (tmp_path / "report.html").read_text()
    assert all(f'<div id="{html_id}">' in report for html_id in objective.curves)
    assert f"{line['eval_loss']:.4f}" in report.partition("Worst validation rows")[2], "the one row's loss is the mean"


def test_eval_and_the_report_expect_only_good_answers(configs, tokenizer, tmp_path):
    config = configs["kto"]
    engine.train(config | {"output_dir": tmp_path, "max_steps": 1, "report_rows": 2})
    model = reference.load(config["model"], tmp_path)
    for flags, rows in [({}, RATED[-2:]), ({"data": config["data"]}, RATED)]:
        good = engine.read_examples([row for row in rows if row["label"]], tokenizer)
        scores = evaluate(str(tmp_path), EvalSettings(dtype="fp32", max_new_tokens=1, **flags))
        assert scores["adapter"]["loss"] == pytest.approx(reference.loss(model, good).item(), rel=1e-4)
    answers, _, worst = (tmp_path / "report.html").read_text().partition("Worst validation rows")
    assert "row 9" in answers
    assert "row 8" not in answers
    assert "row 8, bad" in worst


def test_the_data_command_prints_the_labels(configs, capsys):
    config = configs["kto"]
    data_command.run(["--model", str(config["model"]), "--data", str(config["data"]), "--objective", "kto", "--json"])
    lines = map(json.loads, capsys.readouterr().out.splitlines())
    assert [line["label"] for line in lines] == [row["label"] for row in RATED]


def test_orpo_stays_finite_when_an_answer_is_certain():
    row = Example([5, 6, 7], [-100, -100, 7])
    logprobs = (torch.tensor([-1.0, 0.0], requires_grad=True), torch.tensor([0.0], requires_grad=True))
    loss, _ = orpo.Orpo(RunSettings(model="-")).terms(logprobs, orpo._with_prompt((row, row), 2))
    assert loss.item() == pytest.approx(0.5 + 0.1 * math.log(2))
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(loss, logprobs))


@pytest.mark.parametrize(
    ("rows", "keys", "message"),
    [
        (RATED[:2], {"objective": "orpo"}, "row 1: it has no chosen and rejected, but objective is orpo"),
        (PAIRS, {"objective": "simpo", "train_on_inputs": True}, "SimPO compares only the answers"),
        (RATED, {"objective": "kto", "global_batch_size": 1}, "Set it to 2 or more"),
        (RATED, {}, "row 3: label is False.*Set objective: kto"),
        (RATED, {"objective": "sft"}, "row 3: label is False.*Set objective: kto"),
    ],
)
def test_refusals(base, rows, keys, message, tmp_path):
    with pytest.raises(engine.InputError, match=message):
        engine.train({"model": base, "data": rows, "output_dir": tmp_path, **keys})
