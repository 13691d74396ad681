"""Grids, solvers, kernels and metrics: tensors in, tensors out."""
