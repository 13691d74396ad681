"""How quantized weights are laid out in files, one module per format."""
