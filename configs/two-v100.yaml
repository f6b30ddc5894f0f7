# Mistral-7B with new tokens, with the full embedding and LM head trained, on two GPUs of 16 GiB without bf16.
#   accelerate launch --config_file launch/accelerate/fsdp.yaml -m engine train configs/two-v100.yaml \
#       --data rows.jsonl --add_tokens tokens.txt
model: mistralai/Mistral-7B-v0.1
output_dir: outputs/two-v100
dtype: fp16
parallel: fsdp
train_embeddings: all
embedding_learning_rate: 2e-5
max_length: 2048
global_batch_size: 16
