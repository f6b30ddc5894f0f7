"""Your own loop, with your own loss. It runs unchanged alone or under torchrun, in any mode:

python examples/custom_loop.py
torchrun --nproc-per-node 2 examples/custom_loop.py --parallel fsdp
"""

import argparse
import os

import engine


def focal_loss(logprobs, row):
    """Cross-entropy that counts easy tokens less."""
    return -((1 - logprobs.exp()) * logprobs).sum()


parser = argparse.ArgumentParser()
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--data", default="examples/captain.jsonl")
parser.add_argument("--parallel", default="auto")
parser.add_argument("--out", default="outputs/custom-loop")
arguments = parser.parse_args()

model = engine.load(arguments.model, lora=engine.Lora(r=16), parallel=arguments.parallel, max_length=512)
examples = engine.read_examples(arguments.data, model.tokenizer, max_length=512)
optimizer = engine.Optimizer(model, learning_rate=1e-3)
for step, batch in enumerate(engine.batches(examples, size=8, seed=0), start=1):  # the same batch on every rank
    loss = model.forward_backward(batch, loss_fn=focal_loss)
    grad_norm = optimizer.step()
    if os.environ.get("RANK", "0") == "0":
        print(f"step {step}: loss {loss:.4f}, gradient norm {grad_norm:.3f}")
model.save_adapter(arguments.out)
