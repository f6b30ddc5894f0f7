"""The bar for a whole model in 16 bits: its gradients err at most twice as much as transformers + peft's."""

import torch

import engine
from tests.support import reference, tiny
from tests.support.other_gpu import load_as
from tests.support.reference import engine_gradients, error

# They keep the reference's fp16 gradients from underflowing. As in torch's GradScaler, the first that is finite counts.
_LOSS_SCALES = (1024, 256, 64, 16)


def assert_16_bits_are_accurate(base, adapter, dtype, lengths, quantize="none", gpu=None, **settings):
    torch.manual_seed(0)
    rows = [engine.Example(torch.randint(tiny.VOCAB, (length,))) for length in lengths]
    settings = {"max_length": max(lengths)} | settings
    model = load_as(gpu, base, init_adapter=adapter, dtype=dtype, quantize=quantize, **settings)
    model.forward_backward(rows)
    assert_gradients_are_accurate(model, base, adapter, rows, quantize)


def assert_gradients_are_accurate(model, base, adapter, rows, quantize="none"):
    """The model has just run these rows."""
    ours = engine_gradients(model)

    def peft_gradients(precision, scale):
        plain = reference.load(base, adapter, quantize, rounded=model.dtype).to(model.device)
        for parameter in plain.parameters():
            parameter.data = parameter.data.to(torch.float32 if parameter.requires_grad else precision)
        with model.device, torch.autocast(model.device.type, model.dtype, enabled=precision != torch.float32):
            scaled = reference.loss(plain, rows) * scale
        scaled.backward()
        return {name: parameter.grad / scale for name, parameter in reference.parameters(plain).items()}

    exact = peft_gradients(torch.float32, 1)
    attempts = (peft_gradients(model.dtype, scale) for scale in _LOSS_SCALES)
    theirs = next(attempt for attempt in attempts if all(values.isfinite().all() for values in attempt.values()))
    for name in exact:
        assert error(ours[name], exact[name]) <= 2 * error(theirs[name], exact[name]), name
