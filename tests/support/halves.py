"""The bar for a whole model in 16 bits: its gradients err at most twice as much as transformers + peft's."""

import torch

import engine
from tests.support import reference, tiny
from tests.support.other_gpu import load_as
from tests.support.reference import engine_gradients, error

_LOSS_SCALE = 1024  # keeps the reference's fp16 gradients from underflowing


def assert_16_bits_are_accurate(base, adapter, dtype, lengths, quantize="none", gpu=None, **settings):
    torch.manual_seed(0)
    rows = [engine.Example(torch.randint(tiny.VOCAB, (length,))) for length in lengths]
    settings = {"max_length": max(lengths)} | settings
    model = load_as(gpu, base, init_adapter=adapter, dtype=dtype, quantize=quantize, **settings)
    model.forward_backward(rows)
    ours = engine_gradients(model)

    def peft_gradients(precision):
        plain = reference.load(base, adapter, quantize, rounded=model.dtype).to(model.device)
        for parameter in plain.parameters():
            parameter.data = parameter.data.to(torch.float32 if parameter.requires_grad else precision)
        with model.device, torch.autocast(model.device.type, model.dtype, enabled=precision != torch.float32):
            scaled = reference.loss(plain, rows) * _LOSS_SCALE
        scaled.backward()
        return {name: parameter.grad / _LOSS_SCALE for name, parameter in reference.parameters(plain).items()}

    exact = peft_gradients(torch.float32)
    theirs = peft_gradients(model.dtype)
    for name in exact:
        assert error(ours[name], exact[name]) <= 2 * error(theirs[name], exact[name]), name
