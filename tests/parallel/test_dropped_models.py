"""A process may load one model after another, so a model that is dropped must give its memory back."""

import gc
import weakref

import pytest
import torch

import engine
from engine.training.load import model_settings
from engine.training.loop import train
from engine.training.setup.model_setup import check_setup
from tests.support.layouts import BATCHES, MODES
from tests.support.ranks import run_ranks
from tests.support.sweeps import sweep_config


def watch(model):
    """Weak references to the frozen weights' owner and to the adapters' values."""
    return {"layer": weakref.ref(model.decoder.layers[0]), "adapters": weakref.ref(model.adapters.flat)}


def still_alive(watched):
    return [name for name, reference in watched.items() if reference() is not None]


def wait_for_autograd(device):
    """On a GPU, backward has its own thread. It holds FSDP's last callback until it is next scheduled."""
    torch.ones(1, device=device, requires_grad=True).sum().backward()


def stepped_model(base, mode):
    model = engine.load(base, parallel=mode, max_length=64)
    optimizer = engine.Optimizer(model)
    model.forward_backward(BATCHES[0])
    optimizer.step()
    wait_for_autograd(model.device)
    return model


def left_after_own_loops(base, modes):
    gc.disable()  # so that only the collections that are asked for count
    left = {}
    for mode in modes:
        watched = watch(stepped_model(base, mode))
        gc.collect()
        left[mode] = still_alive(watched)
    return left


def test_one_collection_frees_a_dropped_model(base):
    assert run_ranks(2, left_after_own_loops, base, MODES) == [{mode: [] for mode in MODES}] * 2


@pytest.mark.gpu
def test_one_collection_frees_a_dropped_model_on_a_gpu(base):
    modes = ["ddp", "fsdp", "zero3"]
    assert run_ranks(1, left_after_own_loops, base, modes) == [{mode: [] for mode in modes}]


def left_after_a_sweep(config):
    gc.disable()
    watched = watch(train.run(train.as_config(config)).model)
    gc.collect()
    return still_alive(watched)


def test_one_collection_frees_the_model_of_a_finished_sweep(base, tmp_path):
    config = sweep_config(base, tmp_path, parallel="zero3", max_steps=1)
    assert run_ranks(2, left_after_a_sweep, config) == [[], []]


def left_when_the_next_is_planned(base):
    gc.disable()
    cycle = [stepped_model(base, "zero3")]
    cycle.append(cycle)  # as a user's trainer may be
    watched = watch(cycle[0])
    del cycle
    check_setup(model_settings(base))
    return still_alive(watched)


def test_a_dropped_model_does_not_count_against_the_next(base):
    assert run_ranks(2, left_when_the_next_is_planned, base) == [[], []]


def steps_beside_a_dropped_model(base):
    def start():
        model = engine.load(base, parallel="zero3", max_length=64)
        return model, engine.Optimizer(model, 0.1)

    def step(model, optimizer):
        return model.forward_backward(BATCHES[0]).item(), optimizer.step()

    first, second = start(), start()
    expected = [step(*first), step(*first)]
    got = [step(*second)]
    del first
    gc.collect()
    return [*got, step(*second)], expected


def test_dropping_one_model_does_not_disturb_another(base):
    for got, expected in run_ranks(2, steps_beside_a_dropped_model, base):
        assert got == expected
