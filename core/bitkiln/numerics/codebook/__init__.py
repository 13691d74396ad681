"""Grids whose weights are rounded in runs, each to one entry of a codebook."""
