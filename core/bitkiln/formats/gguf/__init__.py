"""GGUF, for llama.cpp and for diffusers."""
