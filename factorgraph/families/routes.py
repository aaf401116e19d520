"""Where on the user's graph a message travels."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

#: A list of names is cut after this many.
MOST_LISTED = 4


class Link(NamedTuple):
    """One edge of the graph, and the way that a message takes along it.

    `factor` is as it was added, or None where a message is about variables and comes from no one
    factor. `factor_at` and `at` place the two ends in time and plates. A plate that is left out
    stands for all its members.
    """

    factor: Any
    factor_at: Mapping[str, int]
    variable: str
    at: Mapping[str, int]
    to_variable: bool = True


class Route(NamedTuple):
    """The `links` of a message, and the names of its two ends, where the schedule gives them.

    `loops` lists the dimensions of loops whose position those names make plain.
    """

    links: Sequence[Link]
    senders: Sequence[str] | None = None
    receivers: Sequence[str] | None = None
    loops: Sequence[str] = ()


def listed(things: Iterable[object]) -> str:
    """Return the names of the first few distinct things, and how many more there are."""
    distinct = list(dict.fromkeys(things))
    if len(distinct) <= MOST_LISTED:
        return ", ".join(map(str, distinct))
    return f"{listed(distinct[: MOST_LISTED - 1])} and {len(distinct) - MOST_LISTED + 1:,} more"
