"""The files that bitkiln adds to an output."""

CARD_FILE = "README.md"
ERROR_PLOT = "bitkiln-error.png"
BITS_PLOT = "bitkiln-bits.png"
SIZES_PLOT = "bitkiln-sizes.png"
PLOTS = (ERROR_PLOT, BITS_PLOT, SIZES_PLOT)
MODELFILE, HUB_TEMPLATE, HUB_PARAMS = "Modelfile", "template", "params"


def is_run_file(name: str) -> bool:
    """Whether it tells Ollama how to run a model. Among several types, each has its Modelfile."""
    return name in (HUB_TEMPLATE, HUB_PARAMS) or name.partition(".")[0] == MODELFILE
