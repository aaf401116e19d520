"""A schedule as data: edges that hold messages, sends that fill them, and loops around sends."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypeAlias

from factorgraph.engine import tree
from factorgraph.engine.tree import Tree
from factorgraph.engine.user_code.auditing import guarded


@dataclass(frozen=True)
class Shift:
    """The index of the enclosing loop, plus `by`. That loop is over `of`, or the same dimension."""

    by: int = 0
    of: str | None = None


@dataclass(frozen=True, eq=False)
class Edge:
    """A place for one message per position along `dims`.

    Parameters
    ----------
    name
        Shown in the printed schedule and by the debugger.
    like
        The message as a tree of `Spec`. Without it the edge is *local*: it has no storage, takes
        any tree, and lasts until the end of the loop iteration that wrote it.
    dims
        Dimensions whose sizes are known only at run time, such as time. They lead each array.
    ring
        For a dimension, how many of the latest positions to keep in place of all of them.
    fill
        The value that the arrays start with. Without it they start unwritten.
    view
        The messages' `factorgraph.families.Family`, by which the debugger shows and edits them. Or
        just a function, ``view(message, position)``, that labels one as an xarray Dataset.
    """

    name: str
    like: Tree = None
    dims: tuple[str, ...] = ()
    _: KW_ONLY
    ring: Mapping[str, int] = field(default_factory=dict)
    fill: float | None = None
    view: Any = None

    @property
    def local(self) -> bool:
        """Whether the edge has no storage."""
        return self.like is None

    def at(self, positions: Mapping[str, "Position"] | None = None, **more: "Position") -> "Access":
        """Return the message at some positions. Other dimensions follow their enclosing loops.

        A position is a `Shift`, an integer (negative from the end), or an integer edge to look the
        index up in. Positions along dimensions that the edge lacks are ignored. Where the edge
        holds scalars, a lookup may hold an array of indices: a read then gathers an array of that
        shape, and a write scatters one, with repeated indices adding up under ``add=True``.
        """
        given = {**(positions or {}), **more}
        return Access(self, tuple(given.get(dim, Shift()) for dim in self.dims))

    def __repr__(self) -> str:
        return f"Edge({self.name!r})"


@dataclass(frozen=True)
class Access:
    """One message of an edge: a position for each of its dimensions."""

    edge: Edge
    positions: tuple["Position", ...]

    def __str__(self) -> str:
        moved = [
            f"{at.of or dim}{at.by:+d}" if isinstance(at, Shift) else f"{dim}={at}"
            for dim, at in zip(self.edge.dims, self.positions, strict=True)
            if at != Shift()
        ]
        return self.edge.name + (f" @ {', '.join(moved)}" if moved else "")


@dataclass(frozen=True)
class Index:
    """As the input of a send: the index of the enclosing loop over `dim`."""

    dim: str


Position: TypeAlias = Shift | int | Access


def accesses(edges: Tree) -> Tree:
    """Return a tree with each bare edge as its message at the enclosing loops' indices."""
    return tree.apply(lambda leaf: leaf.at() if isinstance(leaf, Edge) else leaf, edges)


@dataclass(frozen=True, eq=False)
class Send:
    """One message: ``output = rule(*inputs)``.

    Parameters
    ----------
    label
        What the rule does, in a few words.
    rule
        A pure function of arrays.
    inputs
        One tree of edges, accesses or `Index` for each argument.
    output
        An edge or access, or a tree of them that mirrors the result. Results broadcast to the
        edge's shape. The first is the message that a step shows.
    add
        Add the result to what the output holds.
    source
        The factor or variable that sends the message.
    pass_name
        The pass that the send belongs to, such as "inward", where its loops do not tell.
    bookkeeping
        Whether it only counts, copies or checks, so that the debugger passes over it.
    """

    label: str
    rule: Callable[..., Tree]
    inputs: Sequence[Tree]
    output: Tree
    _: KW_ONLY
    add: bool = False
    source: Any = None
    pass_name: str = ""
    bookkeeping: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "rule", guarded(self.rule, f"rule of {self.label!r}"))
        object.__setattr__(self, "source", getattr(self.source, "as_added", self.source))
        object.__setattr__(self, "inputs", accesses(tuple(self.inputs)))
        object.__setattr__(self, "output", accesses(self.output))

    @property
    def reads(self) -> list[Access]:
        """The messages that the rule takes."""
        return [leaf for leaf in tree.leaves(self.inputs) if isinstance(leaf, Access)]

    @property
    def writes(self) -> list[Access]:
        """The messages that the rule gives."""
        return tree.leaves(self.output)


@dataclass(frozen=True, eq=False)
class Loop:
    """Steps repeated for each index in ``range(size of dim)[start:stop]``.

    `rare` marks a loop that takes no time to speak of, so that it is compiled small, not fast.
    """

    dim: str
    body: Sequence["Step"]
    _: KW_ONLY
    start: int = 0
    stop: int | None = None
    reverse: bool = False
    rare: bool = False

    def span(self, sizes: Mapping[str, int]) -> range:
        """Return the indices that the loop visits, in increasing order."""
        return range(sizes[self.dim])[self.start : self.stop]


@dataclass(frozen=True, eq=False)
class Scan(Loop):
    """A loop whose iterations may read what earlier ones wrote."""


@dataclass(frozen=True, eq=False)
class Map(Loop):
    """A loop of independent iterations.

    Work that does not depend on the index is done once. An edge without the loop's dimension must
    get the same message from every iteration, or be written with ``add=True``.
    """


@dataclass(frozen=True, eq=False)
class Repeat(Scan):
    """A scan that ends early, after the first iteration that leaves the edge `until` true."""

    until: Edge | None = None


Step: TypeAlias = Send | Loop


def scanned(dims: Sequence[str], steps: Sequence[Step]) -> list[Step]:
    """Return some steps inside a `Scan` over each of `dims`, the first outermost."""
    return [Scan(dims[0], scanned(dims[1:], steps))] if dims else list(steps)


def walk(
    steps: Sequence[Step], around: tuple[Loop, ...] = ()
) -> Iterator[tuple[Step, tuple[Loop, ...]]]:
    """Yield every step in written order, with the loops around it."""
    for step in steps:
        yield step, around
        if isinstance(step, Loop):
            yield from walk(step.body, (*around, step))


class Program:
    """A sequence of steps. It prints as a numbered table.

    A `recurring` one is run many times on the same constants; see `Call.recall`.
    """

    def __init__(self, steps: Sequence[Step], recurring: bool = False) -> None:
        self.steps, self.recurring = tuple(steps), recurring
        self.sends = [step for step, _ in walk(self.steps) if isinstance(step, Send)]
        self.loops = [step for step, _ in walk(self.steps) if isinstance(step, Loop)]
        self.written = {access.edge for send in self.sends for access in send.writes}
        #: Sends whose rule could not be traced, with the reason. They keep the program in NumPy.
        self.untraced: dict[Send, str] = {}
        pending = [access for send in self.sends for access in (*send.reads, *send.writes)]
        for access in pending:
            pending.extend(at for at in access.positions if isinstance(at, Access))
        self.edges = list(dict.fromkeys(access.edge for access in pending))

    def __str__(self) -> str:
        lines, number = [], 0
        for step, around in walk(self.steps):
            indent = "  " * len(around)
            if isinstance(step, Loop):
                lines.append(f"     {indent}{_heading(step)}")
                continue
            number += 1
            arrow = "+=" if step.add else "<-"
            line = f"{number:>3}  {indent}{step.writes[0]} {arrow} {step.label}"
            if step in self.untraced:
                line += f"  [runs in NumPy: {self.untraced[step]}]"
            lines.append(line)
        return "\n".join(lines)

    __repr__ = __str__


def _heading(loop: Loop) -> str:
    bounds = f"[{loop.start or ''}:{'' if loop.stop is None else loop.stop}]"
    words = [type(loop).__name__.lower(), loop.dim + ("" if bounds == "[:]" else bounds)]
    if loop.reverse:
        words.append("backward")
    if isinstance(loop, Repeat) and loop.until is not None:
        words.append(f"until {loop.until.name}")
    return " ".join(words)
