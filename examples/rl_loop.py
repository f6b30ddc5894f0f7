"""Your own RL loop: REINFORCE with the other answers' mean reward as the baseline (RLOO). It runs in any mode:

python examples/rl_loop.py
torchrun --nproc-per-node 2 examples/rl_loop.py --parallel pipeline
"""

import argparse
import os
import random
import re

import engine

PROMPTS = 4
ANSWERS = 8


def reward(answer, numbers):
    """1 if the answer ends in time, and its last number is the sum."""
    found = re.findall(r"\d+", answer.text)
    return float(answer.stopped and found[-1:] == [str(sum(numbers))])


def policy_loss(logprobs, row):
    return -advantages[row] * logprobs.sum()


parser = argparse.ArgumentParser()
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--parallel", default="auto")
parser.add_argument("--steps", type=int, default=15)
parser.add_argument("--out", default="outputs/rl-loop")
arguments = parser.parse_args()

model = engine.load(arguments.model, parallel=arguments.parallel, max_length=128)
optimizer = engine.Optimizer(model, learning_rate=5e-4)
tasks = random.Random(0)  # the same on every rank
for step in range(arguments.steps):
    pairs = [tasks.sample(range(1, 10), 2) for _ in range(PROMPTS)]
    chats = [[{"role": "user", "content": f"What is {a} + {b}?"}] for a, b in pairs]
    prompts = model.tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)["input_ids"]
    samples = model.generate(prompts, max_new_tokens=12, temperature=1.0, n=ANSWERS, seed=step)

    # A prompt's answers are adjacent in the batch, so the prompt is computed only once.
    advantages = {}
    total_reward = 0.0
    for prompt, numbers, answers in zip(prompts, pairs, samples, strict=True):
        rewards = [reward(answer, numbers) for answer in answers]
        total_reward += sum(rewards)
        for answer, own in zip(answers, rewards, strict=True):
            row = engine.Example(prompt + answer.token_ids, [-100] * len(prompt) + answer.token_ids)
            advantages[row] = own - (sum(rewards) - own) / (ANSWERS - 1)

    model.forward_backward(list(advantages), loss_fn=policy_loss)
    optimizer.step()
    if os.environ.get("RANK", "0") == "0":
        print(f"step {step + 1}: reward {total_reward / len(advantages):.2f}")
model.save_adapter(arguments.out)
