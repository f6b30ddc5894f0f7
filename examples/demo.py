"""Teach a small model to answer like a ship's captain, and ask it something new before and after."""

import shutil
import subprocess
import sys
from pathlib import Path

import peft
import transformers
import yaml

CONFIG = Path("configs/cpu-demo.yaml")
QUESTION = "What is the capital of France?"


def answer(model, tokenizer):
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    output = model.generate(**prompt, max_new_tokens=40, do_sample=False)
    return tokenizer.decode(output[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)


def main():
    transformers.logging.disable_progress_bar()
    config = yaml.safe_load(CONFIG.read_text())
    tokenizer = transformers.AutoTokenizer.from_pretrained(config["model"])
    base = transformers.AutoModelForCausalLM.from_pretrained(config["model"], dtype="float32")
    before = answer(base, tokenizer)

    shutil.rmtree(config["output_dir"], ignore_errors=True)  # or the run would resume the last demo
    subprocess.run([sys.executable, "-m", "engine", "train", CONFIG, "--nproc", "1"], check=True)

    after = answer(peft.PeftModel.from_pretrained(base, config["output_dir"]), tokenizer)
    print(f"\nQuestion: {QUESTION}\nBefore:   {before}\nAfter:    {after}")


if __name__ == "__main__":
    main()
