"""How quantized weights are laid out in files, one folder or module for each format."""
