"""The NumPy and SciPy functions that a traced array supports, built from a few operations.

Each module registers its stand-ins in `traced.FUNCTIONS`. They are differentiated as they are
written, so none treats a point apart at which its function is smooth.
"""

from factorgraph.engine.tracing.functions import (
    elementwise,
    indexing,
    matrices,
    ordering,
    products,
    reductions,
    shapes,
)
from factorgraph.engine.tracing.functions.registry import lift

__all__ = [
    "elementwise",
    "indexing",
    "lift",
    "matrices",
    "ordering",
    "products",
    "reductions",
    "shapes",
]
