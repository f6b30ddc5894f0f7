# SimPO on Llama-3-8B in NF4. It has no reference model to constrain it, so start from a model that already answers well.
#   lorafleet train configs/simpo.yaml --data pairs.json
model: meta-llama/Meta-Llama-3-8B-Instruct
output_dir: outputs/simpo
objective: simpo
quantize: nf4
max_length: 1024
global_batch_size: 32
