"""Drawing a graph with matplotlib, with a schedule's order on its links."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from factorgraph.engine.program import Loop, Program, Send, Step, walk
from factorgraph.errors import GraphError
from factorgraph.plots.canvas import literal
from factorgraph.plots.diagram import Diagram
from factorgraph.plots.shapes import (
    HALF_SIDE,
    MARGIN,
    NOTE_AT,
    RADIUS,
    Floor,
    Glyph,
    Wire,
    text_size,
)
from factorgraph.variables import TIME

FILLS = {
    "random": "#eadff2",
    "real": "#dcebf7",
    "discrete": "#fde7c8",
    "input": "#e2f1dc",
    "observed": "#c4c4c4",
}
ACCENT = "#c2262d"
#: Inches for one unit of the layout, and the largest side of a figure.
SCALE, LARGEST = 0.75, 40.0


def draw(
    graph: Any,
    unroll: int | Mapping[str, int] | None = None,
    schedule: Any = None,
    *,
    observed: Collection[str] | Callable[[str, Mapping[str, int]], bool] = (),
    ax: Any = None,
) -> Any:
    """Draw a graph: variables as circles (rounded boxes if discrete), factors as black squares.

    Parameters
    ----------
    graph
        The graph.
    unroll
        How many steps of time to write out, or such a number for each of some dimensions. By
        default the template is drawn, with dashed links to earlier steps.
    schedule
        What `fg.bind` returns. Its messages are numbered in red: on the template as in its printed
        table, and on unrolled time in the order that they are sent.
    observed
        The names of variables to shade. The data themselves will do. Or a function that tells
        it from a name and a place, such as ``{"time": 2}``.
    ax
        Axes to draw on.
    """
    diagram = Diagram(getattr(graph, "template", graph), unroll)
    program = getattr(schedule, "program", schedule)
    if program is not None and not isinstance(program, Program):
        raise GraphError(f"To draw {schedule!r}, bind it first: fg.bind(graph, data, schedule).")
    low, high = _bounds(diagram, 0.9 if program else 0.2)
    scale = min(SCALE * (1.3 if program else 1), LARGEST / max(high - low))
    if ax is None:
        import matplotlib.pyplot as plt

        ax = plt.figure(figsize=scale * (high - low)).add_axes((0, 0, 1, 1))
    else:
        scale = min(ax.get_position().size * ax.figure.get_size_inches() / (high - low))
    ax.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]), aspect="equal")
    ax.set_axis_off()
    pen = _Pen(ax, max(10 * min(scale / SCALE, 1.3), 1))
    for link in diagram.links:
        pen.link(link)
    for shape in diagram.variables:
        name = shape.subject.name
        pen.variable(shape, observed(name, shape.place) if callable(observed) else name in observed)
    for shape in diagram.factors:
        pen.factor(shape, len(diagram.factors) <= 60)
    for where, numbers in _order(diagram, program).items() if program else ():
        pen.numbers(diagram.floor, where, numbers)
    return ax


def _bounds(diagram: Diagram, margin: float) -> tuple[np.ndarray, np.ndarray]:
    boxes = [(shape.xy, shape.half) for shape in (*diagram.variables, *diagram.factors)]
    boxes += [(shape.caption, text_size(shape.label) / 2) for shape in diagram.factors]
    boxes += [(link.along(0.5), text_size(link.note) / 2) for link in diagram.links]
    centres, halves = (np.array(boxes) if boxes else np.zeros((1, 2, 2))).swapaxes(0, 1)
    return (centres - halves).min(0) - margin, (centres + halves).max(0) + margin


def _visits(
    steps: Sequence[Step], sizes: Mapping[str, int], position: dict[str, int]
) -> Iterator[tuple[Send, dict[str, int]]]:
    """Yield the sends in order: a loop over unrolled time in full, and any other loop once."""
    for step in steps:
        if not isinstance(step, Loop):
            yield step, position
        elif step.dim == TIME and TIME in sizes:
            for t in step.span(sizes)[:: -1 if step.reverse else 1]:
                yield from _visits(step.body, sizes, {**position, TIME: t})
        else:
            yield from _visits(step.body, sizes, position)


def _order(diagram: Diagram, program: Program) -> dict[Wire | Glyph, list[int]]:
    found: dict[Wire | Glyph, list[int]] = defaultdict(list)
    brief: dict[Wire | Glyph, list[int]] = defaultdict(list)
    ends = {step for step, around in walk(program.steps) if any(loop.rare for loop in around)}
    visits = (x for x in _visits(program.steps, diagram.sizes, {}) if not x[0].bookkeeping)
    for number, (send, position) in enumerate(visits, 1):
        shapes, links = diagram.site(send, position)
        for where in links[:1] or shapes[:1]:
            (brief if send in ends and not diagram.sizes else found)[where].append(number)
    # On a template the ends of the series would only crowd the slice that repeats.
    return brief | found


def _runs(numbers: Sequence[int]) -> list[str]:
    """Return increasing numbers with each run of three or more as ``3-6``."""
    groups = np.split(numbers, np.flatnonzero(np.diff(numbers) != 1) + 1)
    return [t for g in groups for t in ([f"{g[0]}-{g[-1]}"] if len(g) > 2 else map(str, g))]


class _Pen:
    def __init__(self, ax: Any, size: float) -> None:
        self.ax, self.size = ax, size

    def text(self, xy: Any, text: str, scale: float = 1.0, **style: Any) -> None:
        style = {"ha": "center", "va": "center", "zorder": 4, **style}
        self.ax.text(*xy, literal(text), fontsize=max(self.size * scale, 1), **style)

    def link(self, link: Wire) -> None:
        from matplotlib.patches import PathPatch
        from matplotlib.path import Path

        path = Path(link.controls, [Path.MOVETO, Path.CURVE3, Path.CURVE3])
        dash = "--" if link.note else "-"
        self.ax.add_artist(PathPatch(path, fill=False, color="0.35", linestyle=dash, zorder=1))
        if link.note:
            box = {"facecolor": "white", "linewidth": 0, "pad": 0.5}
            self.text(link.along(NOTE_AT), link.note, 0.65, color="0.35", bbox=box)

    def variable(self, shape: Glyph, observed: bool) -> None:
        from matplotlib.patches import FancyBboxPatch

        half = shape.half
        rounding = 0.12 if shape.kind == "discrete" else RADIUS
        fill = FILLS["observed" if observed and shape.kind != "input" else shape.kind]
        outline = f"round,pad=0,rounding_size={rounding}"
        box = FancyBboxPatch(
            shape.xy - half, 2 * half[0], 2 * RADIUS, outline, fc=fill, ec="0.2", zorder=2
        )
        self.ax.add_artist(box)
        shrink = min(1, 2 * half[0] / (0.125 * len(shape.label)))
        self.text(shape.xy + np.array([0, 0.07 * bool(shape.note)]), shape.label, shrink)
        self.text(shape.xy - np.array([0, 0.16]), shape.note, 0.6, color="0.3")

    def factor(self, shape: Glyph, named: bool) -> None:
        from matplotlib.patches import Rectangle

        side = 2 * HALF_SIDE
        self.ax.add_artist(Rectangle(shape.xy - HALF_SIDE, side, side, color="0.1", zorder=3))
        if named:
            self.text(shape.caption, shape.label, 0.65, color="0.3")

    def numbers(self, floor: Floor, where: Wire | Glyph, numbers: Sequence[int]) -> None:
        runs = _runs(numbers)
        text = "\n".join(" ".join(runs[i : i + 3]) for i in range(0, len(runs), 3))
        if isinstance(where, Wire):
            spot = floor.write(text, where.along(0.4), 0.03)
        else:
            spot = floor.write(text, where.xy, where.half + MARGIN)
        self.text(spot, text, 0.65, color=ACCENT, weight="bold")
