"""The files that bitkiln adds to every output."""

CARD_FILE = "README.md"
ERROR_PLOT = "bitkiln-error.png"
BITS_PLOT = "bitkiln-bits.png"
SIZES_PLOT = "bitkiln-sizes.png"
PLOTS = (ERROR_PLOT, BITS_PLOT, SIZES_PLOT)
