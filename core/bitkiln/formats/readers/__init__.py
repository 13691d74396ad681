"""Readers of quantized checkpoints, whoever wrote them. `known` lists them."""
