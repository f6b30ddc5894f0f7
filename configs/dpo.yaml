# DPO on Llama-3-8B in NF4, with rows of up to 1,000 tokens, within 12 GiB.
#   lorafleet train configs/dpo.yaml --data pairs.json
model: meta-llama/Meta-Llama-3-8B-Instruct
output_dir: outputs/dpo
objective: dpo
quantize: nf4
max_length: 1000
global_batch_size: 8
learning_rate: 5e-6
gpu_memory: 12
