"""A table of cases, as a batch of problems for a graph that has no dimensions of its own."""

import copy
from typing import Any

import numpy as np

from factorgraph.data import series
from factorgraph.labels import unused
from factorgraph.template import Template
from factorgraph.variables import Variable

#: The batch dimension, unless the table's index has a name.
CASE = "case"


def holds_cases(template: Template, frame: Any) -> bool:
    """Tell whether a DataFrame's rows are cases, and not steps, members or components."""
    if template.dims or not len(frame.columns):
        return False
    return frame.columns.nlevels > 1 or any(
        (variable := template.variable(name)).kind == "discrete" or variable.size == 1
        for name in frame.columns
    )


def columns(template: Template, frame: Any) -> list[tuple[Any, series.Series]]:
    """Return the data of each variable along the cases.

    A vector has a column for each component, under a second level of labels.
    """
    index, found = frame.index, []
    dim = unused(index.name if isinstance(index.name, str) else CASE, template.variables)
    labelled = index.nlevels == 1 and index.is_unique and not index.hasnans
    frame = frame.set_axis(index.rename(dim)) if labelled else frame.reset_index(drop=True)
    nested = frame.columns.nlevels > 1
    parts = ((key, frame[key]) for key in frame.columns.unique(0)) if nested else frame.items()
    for key, column in parts:
        variable = copy.copy(template.variable(key))
        variable.over = (dim,)
        if column.ndim == 2 and column.shape[1] == 1:
            column = column.iloc[:, 0]
        if variable.kind == "discrete" and column.ndim == 1:
            column = _as_named(variable, column)
        each = series.read(variable, column, template.implied.get(variable.name, ()))
        found.append((key, each if labelled else series.Series(each.array, each.dims)))
    return found


def _as_named(variable: Variable, column: Any) -> Any:
    """Give back their names to states, such as TRUE or 2, that were parsed as truths or numbers."""
    spelled: dict[str, list[Any]] = {}
    for label in variable.labels if variable.named else ():
        if isinstance(label, str):
            spelled.setdefault(label.lower(), []).append(label)
    if not spelled:
        return column
    renamed = {}
    for value in column.dropna().unique() if column.dtype.kind in "biufO" else ():
        if isinstance(value, int | float | np.number | np.bool_) and value not in variable.labels:
            text = str(value).lower()
            if len(names := spelled.get(text) or spelled.get(text.removesuffix(".0"), [])) == 1:
                renamed[value] = names[0]
    return column.astype(object).map(lambda x: renamed.get(x, x)) if renamed else column
