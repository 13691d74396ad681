"""Text to calibrate and measure on."""
