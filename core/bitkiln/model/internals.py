"""Moved to compat/transformers.py."""

from bitkiln.compat.transformers import build_empty as build_empty
from bitkiln.compat.transformers import building_empty as building_empty
from bitkiln.compat.transformers import fill_buffers as fill_buffers
from bitkiln.compat.transformers import fp32_patterns as fp32_patterns
from bitkiln.compat.transformers import initializes_without as initializes_without
from bitkiln.compat.transformers import is_skipped as is_skipped
from bitkiln.compat.transformers import key_converter as key_converter
from bitkiln.compat.transformers import load_into as load_into
from bitkiln.compat.transformers import may_be_missing as may_be_missing
from bitkiln.compat.transformers import method_sources as method_sources
from bitkiln.compat.transformers import quietly
from bitkiln.compat.transformers import saved_key as saved_key
from bitkiln.compat.transformers import tied_paths as tied_paths
from bitkiln.compat.transformers import unstacks_when_quantized as unstacks_when_quantized

aside = quietly
