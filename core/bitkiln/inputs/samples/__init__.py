"""Realistic inputs for models that do not predict text."""
