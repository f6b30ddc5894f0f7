model: base
data: rows.jsonl
output_dir: run
add_tokens:
- <new>
lora_r: 2
lora_dropout: 0.1
global_batch_size: 4
val_size: 2
eval_steps: 3
learning_rate: 0.01
lr_scheduler: cosine
warmup_steps: 2
weight_decay: 0.1
dtype: fp32
max_steps: 6
save_steps: 3
