# GRPO on two CPU cores: lorafleet train examples/grpo/config.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: examples/grpo/larger.csv
val_size: 100
reward: [examples/grpo/rewards.py:is_right, examples/grpo/rewards.py:is_brief]
reward_weights: [0.8, 0.2]
global_batch_size: 4
max_new_tokens: 8
learning_rate: 5e-4
max_steps: 50
output_dir: outputs/grpo
