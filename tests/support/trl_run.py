"""Stock TRL on a PEFT model, fused or not. As a program, it is one rank under `accelerate launch`.

usage: python -m tests.support.trl_run BASE ADAPTER OUT fused|plain
"""

import json
import os
import sys
from pathlib import Path

import datasets
import peft
import torch
import transformers
import trl

import engine
from tests.support import tiny


def train(base, adapter, out, kind):
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    model = peft.PeftModel.from_pretrained(model, adapter, is_trainable=True, torch_device="cpu")
    if kind == "fused":
        engine.fuse(model)
    rows = datasets.Dataset.from_list([{"input_ids": row.input_ids.tolist()} for row in tiny.make_rows(range(3, 19))])
    settings = trl.SFTConfig(
        out,
        max_steps=4,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        optim="sgd",
        learning_rate=0.1,
        logging_steps=1,
        bf16=False,
        use_cpu=not torch.cuda.is_available(),
        gradient_checkpointing=True,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = trl.SFTTrainer(model, args=settings, train_dataset=rows, processing_class=tiny.make_tokenizer())
    trainer.train()
    trainer.save_model()
    steps = [line for line in trainer.state.log_history if "loss" in line]
    if trainer.is_world_process_zero():
        result = {key: [float(line[key]) for line in steps] for key in ("loss", "grad_norm")}
        Path(out, "result.json").write_text(json.dumps(result | {"fsdp": trainer.is_fsdp_enabled}))


if __name__ == "__main__":
    if torch.cuda.device_count() < 2:
        # Both ranks take GPU 0, which NCCL allows if it takes them for different hosts.
        os.environ.update(LOCAL_RANK="0", NCCL_HOSTID=os.environ["RANK"], NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    train(*sys.argv[1:])
