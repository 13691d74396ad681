"""Choosing the type and the method."""
