from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from triton.runtime.interpreter import InterpretedFunction

import engine
from engine.hardware.profile import GpuProfile
from engine.layers.cost import BatchShape
from tests.support import tiny
from tests.support.allocations import trace
from tests.support.other_gpu import load_as


@pytest.mark.skipif(torch.cuda.is_available(), reason="it stubs Triton's interpreter")
def test_it_declares_what_it_allocates_in_fp8_on_hopper(tmp_path, monkeypatch):
    """The kernels do not run, since only their launchers allocate."""
    pytest.importorskip("triton.tools.tensor_descriptor")
    monkeypatch.setattr(InterpretedFunction, "__getitem__", lambda *_: lambda *_, **__: None)
    monkeypatch.setattr("engine.weights.format_choice.FP8_MIN_SIZE", 0)
    tokens = 1 << 15
    base = tiny.write_model(tmp_path, intermediate_size=1024, num_hidden_layers=1)
    lora = engine.Lora(r=32)
    model = load_as(GpuProfile.named("h100"), base, lora=lora, quantize="fp8", dtype="fp16", kernels="torch")
    context = replace(model.decoder.context, kernel_setting="auto")
    (branches,) = model.definition.spec.build_layer(0, context)._kinds
    fetched = branches.store.fetch(model.decoder.layers[0].weights(), context.kernels)
    weights = branches.stage(fetched, model.adapters, for_forward=True)
    batch = SimpleNamespace(adapters=model.adapters, dropout_keys=None)
    mlp = branches.parts[1]
    x = torch.empty(tokens, mlp.spec.hidden, dtype=torch.float16)

    traced = trace(lambda: mlp.backward(x, mlp.forward(x, weights, batch, keep=True)[1], weights, batch, True)).peak
    cost = mlp.cost(BatchShape.of([tokens]))
    # The branch counts xa with x.
    declared = mlp.gate_up.xa_bytes(tokens) + cost.kept + cost.always_kept + cost.scratch
    assert traced <= declared <= 1.35 * traced
