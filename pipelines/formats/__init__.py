"""Reads the tensor lists of safetensors, GGUF and pickle files. It imports no torch."""
