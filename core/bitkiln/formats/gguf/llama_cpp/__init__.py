"""How llama.cpp's names and layouts differ from transformers'."""
