"""Describing a checkpoint from its headers and config."""
