"""Pictures and recordings to calibrate and measure on."""
