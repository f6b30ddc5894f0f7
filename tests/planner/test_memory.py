"""The memory model against the tensors that the engine really makes. benchmarks/memory.py does it at full size."""

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import engine
from engine.config.schema import ModelSettings, check
from engine.planner.workload import Workload
from engine.training.load import fetch_weights, load_model
from engine.training.setup.model_setup import check_setup, plan_model
from tests.support import tiny
from tests.support.reference import error
from tests.support.zoo import FUSED, GENERIC


class PeakOfNewTensors(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **options or {})
        given, made = (
            {StorageWeakRef(t.untyped_storage()): t for t in tree_leaves(tree) if isinstance(t, torch.Tensor)}
            for tree in ((arguments, options), result)
        )
        self.live = {storage: size for storage, size in self.live.items() if not storage.expired()}
        self.live |= {storage: t.untyped_storage().nbytes() for storage, t in made.items() if storage not in given}
        self.peak = max(self.peak, sum(self.live.values()))
        return result


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return tiny.write_model(
        tmp_path_factory.mktemp("wide"), hidden_size=256, intermediate_size=896, num_hidden_layers=8
    )


def loaded(model, **keys):
    setup = check_setup(check(ModelSettings, {"model": model, "dtype": "fp32", "micro_batch_tokens": 1024, **keys}))
    return load_model(setup, plan_model(setup, Workload.of([512, 512], 2)), fetch_weights(setup))


@pytest.mark.parametrize(
    ("recompute", "quantize"),
    [("none", "int8"), (4, "int8"), *((each, "none") for each in ("none", 4, "all", "offload"))],
)
def test_activations(wide, recompute, quantize):
    model = loaded(wide, recompute=recompute, quantize=quantize)
    with PeakOfNewTensors() as tracker:
        model.check_memory()
    memory = model.plan.ranks[0].memory  # whose buffers the first pass makes
    assert tracker.peak <= memory.activations + memory.buffers <= 1.35 * tracker.peak


@pytest.mark.parametrize(("length", "recompute", "share"), [(512, "none", 0.5), (512, 4, 0.75), (100, "none", 1)])
def test_decoded_weights_wait_in_the_place_of_large_activations(wide, length, recompute, share, monkeypatch):
    model, decoded, batch = loaded(wide, recompute=recompute, quantize="int8"), [], tiny.make_rows([length])
    kind, decode = type(model.kernels.quant), model.kernels.quant.decode
    monkeypatch.setattr(kind, "decode", lambda _, *arguments: decoded.append(decode(*arguments)))
    for parameter in model.adapter_parameters().values():
        parameter.data.normal_(0, 0.05)
    model.forward_backward(batch)
    first, once = len(decoded), model.adapters.gradient.clone()
    model.forward_backward(batch)
    assert len(decoded) - first == share * first
    assert error(model.adapters.gradient, 2 * once) < 1e-5


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"quantize": "nf4"},
        {"quantize": "int8"},
        {"lora_r": 128},
        {"lora_target_modules": "q_proj,lm_head"},
        {"train_embeddings": "all"},
    ],
    ids=str,
)
def test_weights_and_training_state(wide, keys):
    model = loaded(wide, **keys)
    state = engine.Optimizer(model).state_dict()
    memory, decoder = model.plan.ranks[0].memory, model.decoder
    assert memory.weights == sum(unit.frozen.nbytes for unit in decoder.units())
    trained = [
        model.adapters.flat,
        model.adapters.gradient,
        model.trainable.rows,
        decoder.row_values,
        decoder.row_gradient,
    ]
    assert memory.training == pytest.approx(sum(each.nbytes for each in (*trained, *state.values())), rel=0.005)


@pytest.mark.parametrize("name", ["qwen3", "gemma2", "gemma3", "gpt2", "mixtral"])
@pytest.mark.slow
def test_other_families(name, tmp_path):
    shape = {"hidden_size": 256, "intermediate_size": 896, "head_dim": 64, "max_position_embeddings": 1024}
    tiny.write_model(tmp_path, **(FUSED | GENERIC)[name] | shape)
    for recompute in ("none", "all"):
        model = loaded(tmp_path, recompute=recompute)
        with PeakOfNewTensors() as tracker:
            model.check_memory()
        memory, units = model.plan.ranks[0].memory, sum(unit.frozen.nbytes for unit in model.decoder.units())
        assert tracker.peak <= memory.activations <= (1.35 if name in FUSED else 2.5) * tracker.peak
        assert units <= memory.weights <= units + 4 * getattr(model.definition.spec, "loose_values", 0)
