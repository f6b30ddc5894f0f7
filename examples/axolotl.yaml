# A config in Axolotl's format. `lorafleet train examples/axolotl.yaml` runs it, and prints how each key is translated.
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: outputs/axolotl

datasets:
  - path: examples/captain.jsonl
    type: alpaca
val_set_size: 0.1
sequence_len: 512

adapter: lora
lora_r: 16
lora_alpha: 32
lora_target_linear: true

micro_batch_size: 2
gradient_accumulation_steps: 4
num_epochs: 1
learning_rate: 0.001

gradient_checkpointing: true
flash_attention: true
