"""Comparing a node's rules with enumeration and quadrature of its own density."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from factorgraph.errors import GraphError, UnknownNameError
from factorgraph.factor import Factor
from factorgraph.nodes.custom import comparisons
from factorgraph.nodes.custom.comparisons import Discrepancy
from factorgraph.nodes.custom.random_case import RandomCase
from factorgraph.options import generator, require_count


@dataclass(frozen=True)
class Report:
    """What `check` found. It is true if every gap is within the tolerance.

    `untraced` gives, for each rule that cannot be compiled, the reason.
    """

    node: str
    findings: tuple[Discrepancy, ...]
    untraced: Mapping[str, str]
    tolerance: float

    @property
    def failures(self) -> list[Discrepancy]:
        """The findings whose gap is too large."""
        return [each for each in self.findings if not each.gap <= self.tolerance]

    def __bool__(self) -> bool:
        return not self.failures

    def __repr__(self) -> str:
        lines = [f"{self.node}: {'passed' if self else 'FAILED'}"]
        for each in self.findings:
            mark = "FAIL" if each in self.failures else "ok"
            lines.append(f"  {mark:4} {each.rule} against {each.against}: gap {each.gap:.1e}")
        lines += [f"  note {rule} cannot be compiled: {why}" for rule, why in self.untraced.items()]
        return "\n".join(lines)


def check(
    node: Factor,
    known: Mapping[str, Any] | None = None,
    beliefs: Mapping[str, tuple[Any, Any]] | None = None,
    *,
    prior: Factor | None = None,
    tolerance: float = 5e-3,
    cases: int = 3,
    seed: Any = 0,
) -> Report:
    """Compare each rule of a node with enumeration or quadrature of its density.

    Parameters
    ----------
    node
        Any factor, made as for `Graph.add`.
    known
        Values for the ports that will have data, by port name. A count must be given here.
    beliefs
        ``(mean, cov)`` for other real ports; by default random, at about unit scale.
    prior
        For a node that reads a random parameter: that parameter's prior, whose rules are checked.
    tolerance
        The largest gap that passes; see `Discrepancy`.
    cases, seed
        How many random cases to try. Each has other states and beliefs.
    """
    if not isinstance(node, Factor):
        raise GraphError(f"check takes a node with its ports, as Graph.add does, not {node!r}.")
    require_count(cases, "cases", error=GraphError)
    node = node if node.is_resolved else node.resolved()
    for name in (*(known or {}), *(beliefs or {})):
        if name not in node.ports:
            raise UnknownNameError("port", name, node.ports, f" in {node}")
    rng, gaps = generator(seed), dict[tuple[str, str], float]()
    untraced: dict[str, str] = {}
    with np.errstate(all="ignore"):
        for number in range(cases):
            case = RandomCase(node, known or {}, beliefs or {}, number, rng)
            for rule, against, gap in comparisons.every(case, prior):
                gaps[rule, against] = float(np.maximum(gaps.get((rule, against), 0.0), gap))
            untraced |= case.untraced
    if not gaps:
        raise node.lacks("log_density", needed="that another could be checked against")
    findings = tuple(Discrepancy(*key, gap) for key, gap in gaps.items())
    return Report(str(node), findings, untraced, tolerance)
