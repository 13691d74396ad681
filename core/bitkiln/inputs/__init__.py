"""What a model is calibrated and measured on: text, pictures and audio."""
