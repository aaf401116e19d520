"""A labelled message as tables, which the exported page and notebooks both show."""

import html
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from factorgraph.labels import Axis
from factorgraph.plots.parts import Part, component, heaviest

#: The most cells of one table, and the most columns.
MOST_CELLS, MOST_COLUMNS = 4096, 64
#: Parts that lie between zero and one, and get a bar.
SHARES = ("probs", "likelihood")


class Column(NamedTuple):
    """A heading, what it is `about` where the rows do not say, and whether it holds shares."""

    name: str
    about: str = ""
    share: bool = False


class Sheet(NamedTuple):
    """A table with a row for each position along some axes, or for the flat positions `chosen`.

    The `values` (rows, columns) are numbers or texts. `note` says what is left out.
    """

    title: str
    rows: tuple[Axis, ...]
    columns: tuple[Column, ...]
    values: np.ndarray
    chosen: tuple[int, ...] | None = None
    note: str = ""


def sheets(parts: Mapping[str, Part], most: int = MOST_CELLS) -> list[Sheet]:
    """Return a message's tables. Parts over the same axes share one, and a matrix has its own."""
    groups: dict[Any, list[tuple[str, str, Part]]] = {}
    for name, whole in parts.items():
        if whole.values.size:
            about, part = _squeezed(name, whole)
            alone = _is_square(part) or part.shares or part.values.dtype.kind not in "fiu"
            groups.setdefault(name if alone else part.axes, []).append((name, about, part))
    ordered = sorted(groups.values(), key=lambda group: _is_square(group[0][2]))
    return [_cut(_sheet(group), most) for group in ordered]


def as_html(sheet: Sheet) -> str:
    """Return a table as HTML in which every name stays text."""
    shape = [len(axis.labels) for axis in sheet.rows]
    rows = []
    for flat, values in zip(sheet.chosen or range(len(sheet.values)), sheet.values, strict=True):
        index = map(int, np.unravel_index(flat, shape) if shape else ())
        rows.append([*(axis.labels[i] for axis, i in zip(sheet.rows, index, strict=True)), *values])
    head = [axis.name for axis in sheet.rows] + [column.name for column in sheet.columns]
    return table(head, rows, "; ".join(filter(None, [sheet.title, sheet.note])))


def table(head: Sequence[Any], rows: Iterable[Sequence[Any]], caption: str = "") -> str:
    """Return rows of texts and numbers as HTML in which every text stays text."""

    def row(cells: Sequence[Any], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{html.escape(written(x))}</{tag}>' for x in cells)}</tr>"

    title = f'<caption style="text-align:left">{html.escape(caption)}</caption>' * bool(caption)
    body = "".join(row(cells, "td") for cells in rows)
    return f"<table>{title}<thead>{row(head, 'th')}</thead><tbody>{body}</tbody></table>"


def written(value: Any, digits: int = 5) -> str:
    """Return a number to some significant digits, and anything else as it prints."""
    return f"{value:.{digits}g}" if isinstance(value, float | np.floating) else str(value)


def _is_square(part: Part) -> bool:
    return len(part.axes) > 1 and part.axes[-1].name == part.axes[-2].twin.name


def _squeezed(name: str, part: Part) -> tuple[str, Part]:
    """Take out the axes of one entry, and say what they were. Bare axes lose their names."""
    kept = tuple(
        axis._replace(name="") if axis.name.startswith(f"{name}_") else axis
        for axis in part.axes
        if len(axis.labels) > 1 or part.shares
    )
    values = part.values.reshape([len(axis.labels) for axis in kept])
    single = (axis for axis in part.axes if len(axis.labels) == 1 and not part.shares)
    about = next((component(x, 0) for x in single if not x.name.startswith(f"{name}_")), "")
    return about, Part(kept, values, part.shares)


def _sheet(group: Sequence[tuple[str, str, Part]]) -> Sheet:
    name, about, (axes, values, shares) = group[0]
    if len(group) == 1 and len(axes) > 1:
        share = shares or name in SHARES
        columns = tuple(Column(label, "", share) for label in axes[-1].labels)
        across = axes[-1].name
        plain = not across or name.startswith("P(") or _is_square(group[0][2])
        title = name if plain else f"{name}, by {across}"
        title += f" of {about}" * bool(about)
        return Sheet(title, axes[:-1], columns, values.reshape(-1, len(columns)))
    columns = tuple(Column(name, about, name in SHARES) for name, about, _ in group)
    return Sheet("", axes, columns, np.stack([part.values.ravel() for *_, part in group], 1))


def _cut(sheet: Sheet, most: int) -> Sheet:
    """Keep the rows and columns with the largest entries, and say so."""
    values, notes = sheet.values, []
    if values.size <= most and values.shape[1] <= MOST_COLUMNS:
        return sheet
    ranked = sheet.columns[0].share or sheet.columns[0].name == "weight"
    if values.shape[1] > MOST_COLUMNS:
        kept = heaviest(values.max(0), MOST_COLUMNS) if ranked else np.arange(MOST_COLUMNS)
        which = "heaviest" if ranked else "first"
        notes.append(f"the {which} {MOST_COLUMNS} of {values.shape[1]:,} columns")
        values = values[:, kept]
        sheet = sheet._replace(columns=tuple(sheet.columns[k] for k in kept))
    if len(values) > (count := math.ceil(most / values.shape[1])):
        ranked = ranked and not sheet.title
        kept = heaviest(values[:, 0], count) if ranked else np.arange(count)
        notes.append(f"the {'heaviest' if ranked else 'first'} {count:,} of {len(values):,} rows")
        values, sheet = values[kept], sheet._replace(chosen=tuple(kept.tolist()))
    return sheet._replace(values=values, note="only " + " and ".join(notes))
