"""TRL's SFTTrainer on lorafleet's kernels. One line is added to an ordinary script. It needs `pip install trl`.

python examples/trl_sft.py
accelerate launch --config_file launch/accelerate/fsdp.yaml examples/trl_sft.py
"""

import argparse

import datasets
import peft
import torch
import transformers
import trl

import engine

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--data", default="examples/captain.jsonl")
parser.add_argument("--out", default="outputs/trl-sft")
arguments = parser.parse_args()

rows = datasets.Dataset.from_json(arguments.data).map(
    lambda row: {
        "prompt": [{"role": "user", "content": row["instruction"]}],
        "completion": [{"role": "assistant", "content": row["output"]}],
    }
)
base = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
model = peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))
engine.fuse(model)

on_gpu = torch.cuda.is_available()
bf16 = on_gpu and torch.cuda.get_device_capability() >= (8, 0)
settings = trl.SFTConfig(
    arguments.out, num_train_epochs=1, learning_rate=1e-3, logging_steps=1, bf16=bf16, fp16=on_gpu and not bf16
)
trainer = trl.SFTTrainer(model, args=settings, train_dataset=rows)
trainer.train()
trainer.save_model()
