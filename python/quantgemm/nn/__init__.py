"""Modules that take and return floats and hold quantized weights."""

from quantgemm.nn._experts import Experts
from quantgemm.nn._linear import Linear

__all__ = ["Experts", "Linear"]
