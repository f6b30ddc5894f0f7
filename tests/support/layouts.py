"""The layouts that distributed tests cover, and the training run that most of them compare."""

from dataclasses import replace

import pytest
import torch

import engine
from engine.planner.rank_plan import fit
from tests.support import reference, tiny

MODES = ["ddp", "fsdp", "zero1", "zero2", "zero3", "pipeline"]
LEARNING_RATE = 0.1
# Unequal rows; then a batch that no rank count divides; then fewer rows than ranks.
BATCHES = [tiny.make_rows([1, 3, 9, 27], 0), tiny.make_rows([5, 2, 11, 1, 7, 4, 3], 1), tiny.make_rows([6], 2)]
# The same in few tokens, for Triton's interpreter.
SHORT_BATCHES = [tiny.make_rows([1, 2, 5], 0, 2), tiny.make_rows([2, 1, 3, 1, 1], 1, 1), tiny.make_rows([3], 2, 2)]


# These add little to the other rank counts of their modes, so CI leaves them out.
_SLOW_LAYOUTS = {("ddp", 3), ("zero1", 2), ("zero1", 3), ("zero2", 3), ("zero3", 3)}


def layouts(modes=MODES, counts=(2, 3)):
    """Parametrizes `ranks`, and `layout` with settings for `engine.load`. Pipelines also run as two replicas."""
    cases = []
    for mode in modes:
        for count in counts:
            marks = [pytest.mark.slow] if (mode, count) in _SLOW_LAYOUTS else []
            cases.append(pytest.param(count, {"parallel": mode}, id=f"{mode}-{count}", marks=marks))
    if "pipeline" in modes:
        cases.append(pytest.param(4, {"parallel": "pipeline", "pipeline_stages": 2}, id="pipeline-2x2"))
    return pytest.mark.parametrize(("ranks", "layout"), cases)


def train_steps(model, batches=BATCHES, **settings):
    """SGD, because Adam would hide a gradient of the wrong scale. The norm is clipped at every step."""
    optimizer = engine.Optimizer(model, LEARNING_RATE, **{"optimizer": "sgd"} | settings)
    result = {"losses": [], "norms": [], "weights": []}
    for batch in batches:
        result["losses"].append(model.forward_backward(batch).item())
        result["norms"].append(optimizer.step())
        result["weights"].append(reference.engine_weights(model))
    return result


def steps_through(checkpoints, make):
    """`make` returns a model and its optimizer. With a folder of `checkpoints`, it is called anew for each step."""
    model = None
    for batch in BATCHES:
        if model is None or checkpoints:
            model, optimizer = make()
        if checkpoints:
            engine.load_checkpoint(checkpoints, model, optimizer)
        model.forward_backward(batch)
        optimizer.step()
        if checkpoints:
            engine.save_checkpoint(checkpoints, model, optimizer)
    return model, optimizer


def reference_steps(peft_model, batches=BATCHES, max_grad_norm=1.0):
    """The steps of `train_steps`, taken by transformers + peft."""
    parameters = reference.parameters(peft_model)
    start = {name: parameter.detach().clone() for name, parameter in parameters.items()}
    optimizer = torch.optim.SGD(parameters.values(), LEARNING_RATE)
    losses, norms = reference.train(peft_model, batches, optimizer, max_grad_norm)
    assert min(norms) > max_grad_norm, "clipping should be active"
    return {"losses": losses, "norms": norms, "start": start, "end": parameters}


def merged(dicts):
    """One dict from every rank's. Ranks that hold the same tensor must agree to the bit."""
    whole = {}
    for tensors in dicts:
        for name, tensor in tensors.items():
            assert torch.equal(whole.setdefault(name, tensor), tensor), name
    return whole


def changes(end, start):
    """Tests compare these in place of the weights, which hardly move in three steps."""
    assert end.keys() == start.keys()
    return {name: end[name] - start[name] for name in start}


def assert_same_run(results, expected, end=None):
    """`results` are the ranks' from `train_steps`. `end` has the final weights, if not only adapters train."""
    for result in results:
        assert result["losses"] == pytest.approx(expected["losses"], rel=1e-5)
        assert result["norms"] == pytest.approx(expected["norms"], rel=1e-4)
    weights_by_rank = [result["weights"] for result in results]
    steps = [merged(weights) for weights in zip(*weights_by_rank, strict=True)]
    start = expected["start"]
    reference.assert_same(changes(end or steps[-1], start), changes(expected["end"], start))


def in_groups(model, group):
    """Whatever the plan says, so many micro-batches share each fetch of the weights."""
    recovery = model.recovery
    ranks = [fit(model.plan.job, replace(rank.placement, group=group), rank.budget) for rank in model.plan.ranks]
    recovery.plan = replace(model.plan, ranks=tuple(ranks))
    recovery._apply(ranks[model.ranks.rank])
    return model


def with_state_on_host(model):
    """The optimizers that are made for it keep their state there, whatever the plan says."""
    plan = model.recovery.current
    model.recovery.current = replace(plan, placement=replace(plan.placement, state_on_host=True))
    return model
