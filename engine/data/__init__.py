"""Training data: reads rows, tokenizes them into a cached file, and packs each step's examples into micro-batches."""
