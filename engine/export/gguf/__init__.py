"""A run as a GGUF file for llama.cpp, with a Modelfile for Ollama. Start reading at export.py.

llama.cpp's own converter and quantizer write the file. This package prepares what they read.
"""
