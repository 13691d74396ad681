"""The tokenizer models of llama.cpp."""
