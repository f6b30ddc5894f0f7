# Mistral-7B in NF4, with rows of 14,500 tokens, on one GPU of 48 GiB. It needs no offloading, so little host memory.
#   lorafleet train configs/long-rows.yaml --data rows.jsonl
model: mistralai/Mistral-7B-v0.1
output_dir: outputs/long-rows
quantize: nf4
max_length: 14500
global_batch_size: 32
optimizer: adamw_8bit
