"""Merging a LoRA adapter into its base, one tensor at a time."""
