"""Message families: how each kind of message is labelled, edited, compared and judged.

An edge names its `Family` as its ``view``. Nothing here runs until someone looks at a message; the
arithmetic of the messages themselves is in `factorgraph.messages`.
"""

from factorgraph.families.base import Arrays, Family, Parts, family_of, observation, scalar
from factorgraph.families.naming import Naming
from factorgraph.families.routes import Link, Route, listed

__all__ = [
    "Arrays",
    "Family",
    "Link",
    "Naming",
    "Parts",
    "Route",
    "family_of",
    "listed",
    "observation",
    "scalar",
]
