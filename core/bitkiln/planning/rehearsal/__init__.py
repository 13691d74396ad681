"""Trying a job on a tiny random model of the same family, before the real one is touched."""
