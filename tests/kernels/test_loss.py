import pytest
import torch

from tests.support.kernels import assert_accurate, every_version, inset, kernels, random


@every_version
@pytest.mark.parametrize(
    ("vocab", "cap", "temperature"),
    [(301, None, 1.0), (40003, None, 1.0), (301, 30.0, 1.0), (70003, None, 0.6), (301, 30.0, 2)],
)
def test_logprobs_and_gradient(kind, dtype, vocab, cap, temperature):
    def formula(logits):
        logits = logits.clone().requires_grad_()
        capped = cap * (logits / cap).tanh() if cap else logits
        picked = (capped / temperature).log_softmax(1).gather(1, targets[:, None])[:, 0]
        return picked, picked, torch.autograd.grad(picked, logits, weights.to(logits.dtype))[0]

    logits = random(9, vocab, dtype=dtype, scale=4) + 20
    weights = random(9)
    targets = torch.randint(vocab, (9,), device=logits.device)
    targets[:2] = torch.tensor([0, vocab - 1])
    loss = kernels(kind).loss
    gradient = inset(logits)
    alone = loss.logprobs(gradient, targets, cap=cap, temperature=temperature)
    assert torch.equal(gradient, logits)
    assert_accurate([alone, loss.logprobs(gradient, targets, weights, cap, temperature), gradient], formula, logits)
