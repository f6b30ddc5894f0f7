# Two CPU cores, about two minutes. `make demo` runs it.
# The data was written by a language model for this project.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: examples/captain.jsonl
output_dir: outputs/demo
val_size: 4
global_batch_size: 8
epochs: 6
learning_rate: 1e-3
eval_steps: 12
