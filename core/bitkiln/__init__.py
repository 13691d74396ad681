"""Quantize a Hugging Face model into a stock, checked and measured checkpoint."""
