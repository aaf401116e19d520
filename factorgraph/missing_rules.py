"""The report for a rule that a factor lacks: what it has, what is near, and a stub to fill in."""

import difflib
import inspect
from collections.abc import Sequence

from factorgraph.errors import MissingRuleError
from factorgraph.rules import Capabilities, Flags

#: For each rule: whether it takes the child, and the last line of its stub.
_RULES = {
    "log_density": (True, "return log_of_the_factor"),
    "tilted": (True, "return log_mass, mean, cov  # of the unknown ports, times the factor"),
    "forward": (False, "return gaussian_of_the_child"),
    "draw": (False, "return value_of_the_child"),
}


def missing_rule(
    factor: Flags, ports: Sequence[str], has: Capabilities, names: Sequence[str], needed: str
) -> MissingRuleError:
    """Return the error for a factor that has none of the named rules."""
    kind = type(factor)
    own = [
        name
        for base in kind.__mro__
        if not base.__module__.startswith("factorgraph.")
        for name, value in vars(base).items()
        if inspect.isfunction(value) and not name.startswith("_")
    ]
    known = [*_RULES, *(f"to_{port}" for port in ports)]
    lines = [
        f"{factor} has no rule {needed}. Define {' or '.join(names)} on {kind.__name__}, or give "
        "data for the variables that it reads."
    ]
    if others := [name for name in known if name in (has.names if name in _RULES else own)]:
        lines.append(f"It has rules for other cases: {', '.join(others)}.")
    for name in (name for name in own if name not in known):
        for meant in difflib.get_close_matches(name, known, n=1, cutoff=0.5):
            lines.append(f"Is its method {name} meant to be {meant}?")
    for name in [name for name in names if name in _RULES][:1]:
        with_child, body = _RULES[name]
        taken = [port for port in ports if with_child or port != factor.child]
        arguments = ", ".join(["self", *["noise"] * (name == "draw"), *taken])
        lines += ["A stub:", "", f"    def {name}({arguments}):", f"        {body}"]
    return MissingRuleError("\n".join(lines))
