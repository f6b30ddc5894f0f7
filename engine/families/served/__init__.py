"""What llama.cpp and Ollama do with particular families, which `lorafleet export` has to allow for."""
