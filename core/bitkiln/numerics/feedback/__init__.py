"""Rounding columns in order, each making up for the errors of those before it (GPTQ)."""
