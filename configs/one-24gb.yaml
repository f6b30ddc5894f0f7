# An 8B model in NF4 on one GPU of 24 GiB.
#   lorafleet train configs/one-24gb.yaml --data rows.jsonl
model: meta-llama/Meta-Llama-3-8B-Instruct
output_dir: outputs/one-24gb
quantize: nf4
max_length: 2048
global_batch_size: 16
lora_dropout: 0.05
lr_scheduler: cosine
warmup_steps: 0.03
val_size: 0.02
