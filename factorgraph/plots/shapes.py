"""The shapes and links of a diagram, and a record of the room that they take."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

#: Half the height of a variable, and half the side of a factor.
RADIUS, HALF_SIDE = 0.36, 0.11
#: The width and height of a letter of the small print beside shapes and links.
LETTER = np.array([0.075, 0.16])
#: The room that is left around a variable.
MARGIN = 0.1
#: What it costs to draw over a cell of a link, and of a shape or a text.
LINE, SOLID = 2, 12
#: How far along a link its note is.
NOTE_AT = 0.4
#: The side of a cell of the `Floor`, and how many cells it has each way before it wraps around.
CELL, CELLS = 0.1, 2048


@dataclass(eq=False)
class Glyph:
    """A variable or factor at one place along the unrolled dimensions.

    `kind` is ``"factor"`` or the variable's kind, and `note` names the dimensions left rolled up.
    `caption` is where a factor's label goes.
    """

    subject: Any
    place: Mapping[str, int]
    kind: str
    label: str
    note: str = ""
    xy: np.ndarray = field(default_factory=lambda: np.zeros(2))
    caption: np.ndarray = field(default_factory=lambda: np.zeros(2))

    @property
    def half(self) -> np.ndarray:
        """Half the width and height. A variable's width grows with its name, up to a point."""
        if self.kind == "factor":
            return np.full(2, HALF_SIDE)
        width = max(0.065 * len(self.label), 0.04 * len(self.note))
        return np.array([np.clip(width, RADIUS, 0.7), RADIUS])


@dataclass(eq=False)
class Wire:
    """A factor's mention of a variable. `note` is any lag or step that the picture cannot show.

    It is a quadratic curve, whose middle control point lies `bow` to the side.
    """

    factor: Glyph
    variable: Glyph
    note: str
    child: bool
    bow: float = 0.0

    @property
    def controls(self) -> np.ndarray:
        """The curve's three control points."""
        start, end = self.factor.xy, self.variable.xy
        normal = np.array([end[1] - start[1], start[0] - end[0]])
        return np.array([start, (start + end) / 2 + self.bow * normal / np.hypot(*normal), end])

    def along(self, share: Any) -> np.ndarray:
        """Return the points (..., 2) at some shares of the way from the factor to the variable."""
        t = np.asarray(share)[..., None]
        return np.concatenate([(1 - t) ** 2, 2 * t * (1 - t), t**2], -1) @ self.controls


class Floor:
    """How much it would spoil the picture to draw over each small cell of it."""

    def __init__(self) -> None:
        self._cells = np.zeros((CELLS, CELLS), np.uint8)

    def cost(self, points: np.ndarray) -> np.ndarray:
        """Return the cost (...) of drawing on each of some points (..., 2)."""
        return self._cells[_cell(points)].astype(float)

    def claim(self, points: np.ndarray, cost: int) -> None:
        """Mark some points as drawn on."""
        self._cells[_cell(points)] = np.maximum(self._cells[_cell(points)], cost)

    def write(self, text: str, anchor: np.ndarray, clear: Any) -> np.ndarray:
        """Find and claim the freest place for a text beside a box of half size `clear`."""
        half = text_size(text) / 2
        ways = np.array([[0, 1], [0, -1], [1, 0], [-1, 0], [1, 1], [-1, 1], [1, -1], [-1, -1]])
        reach = half + clear + CELL - 0.06 * (abs(ways).sum(1, keepdims=True) - 1)
        spots = anchor + np.concatenate([ways * reach, ways * (reach + 0.2)])
        costs = self.cost(spots[:, None] + box(half)).sum(-1) + 2 * LINE * (np.arange(16) >= 8)
        best = spots[np.argmin(costs)]
        self.claim(best + box(half), SOLID)
        return best


def text_size(text: str) -> np.ndarray:
    """Return about the width and height of some small print."""
    lines = text.split("\n")
    return LETTER * [max(map(len, lines)), len(lines)]


def box(half: np.ndarray) -> np.ndarray:
    """Return points (count, 2) that touch every cell of a box about the origin."""
    axes = (np.linspace(-side, side, int(2 * side / CELL) + 2) for side in half)
    return np.stack(np.meshgrid(*axes), -1).reshape(-1, 2)


def _cell(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    # The odd offset keeps round coordinates off the cells' borders, so that slices look alike.
    index = np.floor(points / CELL + 0.487).astype(int) % CELLS
    return index[..., 0], index[..., 1]
