"""compressed-tensors, the format that vLLM serves."""
