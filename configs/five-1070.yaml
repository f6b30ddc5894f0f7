# Llama-7B in fp16 on five GPUs of 8 GiB without bf16, with 10 GiB of host memory. The planner picks a pipeline.
#   launch/mixed.sh configs/five-1070.yaml --data alpaca.json
model: huggyllama/llama-7b
output_dir: outputs/five-1070
max_length: 512
global_batch_size: 128
lora_dropout: 0.05
learning_rate: 3e-4
