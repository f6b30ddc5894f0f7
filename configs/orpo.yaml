# ORPO on Llama-3-8B in NF4: SFT and preferences in one run, so it can start from a base model.
#   lorafleet train configs/orpo.yaml --data pairs.json
model: meta-llama/Meta-Llama-3-8B
output_dir: outputs/orpo
objective: orpo
quantize: nf4
max_length: 1024
global_batch_size: 16
