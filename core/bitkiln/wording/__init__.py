"""Sizes, durations and tables as people read them."""
