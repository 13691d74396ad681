"""What a checkpoint means: its empty skeleton, its names and the one-block walk."""
