"""Measuring a quant against its original."""
