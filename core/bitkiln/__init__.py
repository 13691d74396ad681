"""Quantize a Hugging Face model into a stock, checked and measured checkpoint."""

from bitkiln.api import compare, inspect, load, plan, quantize
from bitkiln.formats import registry as _registry  # noqa: F401 (it lists the quant types)
from bitkiln.records.errors import BitkilnError, PastLimit
from bitkiln.records.events import Event
from bitkiln.records.plan import Plan, Weight
from bitkiln.records.recipe import Recipe
from bitkiln.records.results.comparison import Compared, Comparison
from bitkiln.records.results.inspection import Inspection
from bitkiln.records.results.quality import Quality
from bitkiln.records.results.report import Report
from bitkiln.records.version import VERSION as __version__

__all__ = [
    "BitkilnError",
    "Compared",
    "Comparison",
    "Event",
    "Inspection",
    "PastLimit",
    "Plan",
    "Quality",
    "Recipe",
    "Report",
    "Weight",
    "__version__",
    "compare",
    "inspect",
    "load",
    "plan",
    "quantize",
]
