"""Inputs like those of a model's own work, for models that do not predict text."""
