"""What factors are written in: coefficients, and affine sums of them and of variables."""

from factorgraph.expressions.arithmetic import select
from factorgraph.expressions.arrays import Choices, Coefficient, Parameter
from factorgraph.expressions.base import Affine, Expression, Operation, Term
from factorgraph.expressions.conversion import (
    affine,
    applied,
    argument,
    array,
    coefficient,
    computed,
    expression,
)
from factorgraph.expressions.formulas import Formula, ParameterTape
from factorgraph.expressions.varying import Varying

__all__ = [
    "Affine",
    "Choices",
    "Coefficient",
    "Expression",
    "Formula",
    "Operation",
    "Parameter",
    "ParameterTape",
    "Term",
    "Varying",
    "affine",
    "applied",
    "argument",
    "array",
    "coefficient",
    "computed",
    "expression",
    "select",
]
