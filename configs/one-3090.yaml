# Llama-3-8B in 16 bits, with rows of 4,096 tokens, on one GPU of 24 GiB.
#   lorafleet train configs/one-3090.yaml --data rows.jsonl
model: meta-llama/Meta-Llama-3-8B
output_dir: outputs/one-3090
max_length: 4096
global_batch_size: 16
