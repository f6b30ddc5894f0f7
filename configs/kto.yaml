# KTO on Llama-3-8B in NF4, from answers with a label of true or false.
#   lorafleet train configs/kto.yaml --data rated.json
model: meta-llama/Meta-Llama-3-8B-Instruct
output_dir: outputs/kto
objective: kto
quantize: nf4
max_length: 1024
global_batch_size: 32
