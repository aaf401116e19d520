"""The size of a problem as a chain would see it, and the limits that routing holds it against."""

import math
from typing import TYPE_CHECKING, NamedTuple

from factorgraph.data.problem import Problem
from factorgraph.factor import Factor
from factorgraph.layout.sliced.grounding import ONCE, Shape
from factorgraph.template import Template
from factorgraph.variables import TIME

if TYPE_CHECKING:
    pass

#: A chain compiles a slice of about this many factors. Over a plate it is used only for fewer.
WIDE_SLICE, NARROW_SLICE = 500, 64
#: A chain's compile time grows with its hidden real slots. Beyond these, over time and over a
#: plate, a tree gives the first answer far sooner.
MANY_SLOTS, SEVERAL_SLOTS = 24, 8
#: A step that a factor is pinned to adds loops, which take as long to compile as this many slots.
SLOTS_PER_PIN = 3
#: A chain whose message has more states than two to this power may lose to a tree.
WIDE_FRONTIER_BITS = 14
#: The best path and draws try every path of a switching chain, up to this many.
FEW_PATHS = 2**14


class Outline(NamedTuple):
    """A problem as a chain would see it, apart from the length of time.

    A slice has `factors` and hidden real `slots`, and is `repeated` over plates. A message has
    `bits`. The problem is `regular` unless some factor has no exact rule, and `mixed` if it hides
    both kinds of variable.
    """

    factors: int
    slots: int
    repeated: int
    bits: float
    regular: bool
    real: bool
    mixed: bool

    @classmethod
    def of(cls, problem: Problem) -> "Outline":
        """Return the outline of a problem, which its template keeps."""
        template = problem.template
        plates = (problem.axes.sizes[dim] for dim in template.dims if dim != TIME)
        # The outline of a plain discrete network is the same whatever is observed.
        plain = not template.dims and template.bound("discrete", lambda: _is_discrete(template))
        key = ("outline", plain or problem.form, *plates)
        return template.bound(key, lambda: cls._of(problem))

    def unrolled(self, problem: Problem) -> int:
        """Return the number of factors with every step and member written out."""
        return self.factors * self.repeated * problem.axes.sizes.get(TIME, 1)

    @property
    def wide(self) -> bool:
        """Whether a slice or a message is so large that a tree is likely to be quicker."""
        large = self.factors > WIDE_SLICE or self.slots > MANY_SLOTS
        return self.regular and (large or self.bits > WIDE_FRONTIER_BITS)

    @classmethod
    def _of(cls, problem: Problem) -> "Outline":
        template, shape, sizes = problem.template, Shape.of(problem), problem.sizes
        looped, variables = {shape.along, *shape.batch}, template.variables.values()
        hidden = [v for v in variables if v.kind != "input" and not problem.complete(v.name)]
        reals = {v for v in hidden if v.kind == "real"}

        def count(dims: tuple[str, ...], entries: dict[str, int]) -> int:
            return math.prod(entries.get(dim) or sizes[dim] for dim in dims if dim not in looped)

        pins = {ref.step for refs in template.refs.values() for ref in refs} - {None, 0}
        bits, slots = 0.0, SLOTS_PER_PIN * len(pins)
        for v in hidden if shape.along != ONCE else ():
            lags = [ref.delay for ref in template.refs[v.name]]
            held = max([0, *lags]) if shape.along in v.over else 1
            if v not in reals:
                bits += held * count(v.over, {}) * math.log2(v.size)
            elif held or v.name not in problem.observed:  # readings with gaps share one slot
                slots += max(held, 1) * count(v.over, {})
        return cls(
            sum(count(factor.dims, factor.entries) for factor in template.factors),
            slots,
            math.prod(size for dim, size in sizes.items() if dim in looped and dim != TIME),
            bits,
            all(has_exact_rule(factor, problem) for factor in template.factors),
            bool(reals),
            0 < len(reals) < len(hidden),
        )


def few_paths(problem: Problem) -> bool:
    """Tell whether every path of the hidden discrete variables can be tried."""
    variables, sizes = problem.template.variables, problem.axes.sizes
    bits = sum(
        math.log2(variable.size) * math.prod(sizes[dim] for dim in variable.over)
        for name, variable in variables.items()
        if variable.kind == "discrete" and not problem.complete(name)
    )
    return TIME not in sizes or bits <= math.log2(FEW_PATHS)


def has_exact_rule(factor: Factor, problem: Problem) -> bool:
    """Tell whether a factor needs no approximation, given which of its reals are known."""
    reals = (ref.variable.name for ref in factor.refs if ref.variable.kind == "real")
    if not all(map(problem.complete, reals)):
        return factor.linear
    return factor.has.log_density


def _is_discrete(template: Template) -> bool:
    return all(variable.kind == "discrete" for variable in template.variables.values())
