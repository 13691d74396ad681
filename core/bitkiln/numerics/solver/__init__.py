"""Choosing codes and scales from a layer's statistics."""
