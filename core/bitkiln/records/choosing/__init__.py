"""Choosing a type from where the output will run."""
