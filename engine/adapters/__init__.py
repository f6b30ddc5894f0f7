"""What trains: LoRA's matrices and embedding rows, which modules get them, and PEFT's files."""
