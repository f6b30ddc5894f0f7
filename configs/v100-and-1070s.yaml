# Llama-7B in fp16 on one V100 and two GTX 1070s. The planner gives the V100 most of the layers.
#   launch/mixed.sh configs/v100-and-1070s.yaml --data alpaca.json
model: huggyllama/llama-7b
output_dir: outputs/v100-and-1070s
max_length: 512
global_batch_size: 64
lora_dropout: 0.05
