"""Write api.md from the docstrings: ``python docs/write_api.py``. A test holds it current."""

import functools
import inspect
import re
from pathlib import Path
from typing import Any

import factorgraph as fg
from factorgraph import models, nodes, schedules, variables
from factorgraph.models import plants
from factorgraph.results import beliefs, explanation
from factorgraph.schedules.chain.beliefs import ChainPosterior
from factorgraph.schedules.debugging.run import Run
from factorgraph.schedules.debugging.steps import Step
from factorgraph.schedules.recurrence.snapshot import Snapshot
from factorgraph.schedules.streaming.base import Stream
from factorgraph.schedules.streaming.driver import RecurrentStream

PAGE = Path(__file__).with_name("api.md")
MODULES = {
    "fg": fg,
    "nodes": nodes,
    "schedules": schedules,
    "models": models,
    "models.plants": plants,
}
#: Classes that calls return and users do not construct.
RETURNED = [
    *(variables.Ref, variables.Variable, beliefs.Belief, beliefs.GaussianBelief),
    *(beliefs.DiscreteBelief, ChainPosterior, explanation.Explanation, Stream),
    *(RecurrentStream, Snapshot, Run, Step),
]


def signature(name: str, function: Any) -> str:
    """Return a call with its defaults, and without its type annotations."""
    shown = inspect.signature(function)
    bare = [
        p.replace(annotation=p.empty)
        for p in shown.parameters.values()
        if p.name not in ("self", "cls")
    ]
    return name + re.sub(
        r" at 0x\w+", "", str(shown.replace(parameters=bare, return_annotation=shown.empty))
    )


def prose(thing: Any) -> str:
    """Return a NumPy-style docstring as Markdown."""
    text = re.sub(r"\nExamples\n-+\n.*", "", inspect.getdoc(thing) or "", flags=re.S)
    text = re.sub(
        r"^(\S.*)\n((?:    .*\n?)+)",
        lambda m: f"- `{m[1].replace('`', '')}`: {' '.join(m[2].split())}\n",
        text,
        flags=re.M,
    )
    return re.sub(r"^(\w+)\n-{3,}$", r"**\1**\n", text, flags=re.M).replace("``", "`").strip()


def members(of: type) -> list[str]:
    """Return a table of a class's own public methods and properties."""
    rows = []
    for name, member in vars(of).items():
        if name.startswith("_"):
            continue
        if isinstance(member, property | functools.cached_property) or inspect.isfunction(member):
            call = signature(name, member) if inspect.isfunction(member) else name
            summary = " ".join(prose(member).split("\n\n")[0].split()).replace("|", "&#124;")
            rows.append(f"| `{call}` | {summary} |")
    return ["| Member | |", "|---|---|", *rows, ""] if rows else []


def entry(name: str, thing: Any, constructed: bool = True) -> list[str]:
    """Return the lines about one function or class."""
    is_error = isinstance(thing, type) and issubclass(thing, Exception)
    lines = [f"### {name}", ""]
    if constructed and not is_error:
        lines += [f"`{signature(name, thing)}`", ""]
    own = isinstance(thing, type) and not issubclass(thing, fg.Factor | schedules.Schedule)
    return [*lines, prose(thing), "", *(members(thing) if own else [])]


def page() -> str:
    """Return the whole reference."""
    lines = ["# API reference", "", "Generated from the docstrings by `docs/write_api.py`.", ""]
    for prefix, module in MODULES.items():
        lines += [f"## {module.__name__}", ""]
        for name in sorted(module.__all__, key=str.lower):
            if not inspect.ismodule(thing := getattr(module, name)):
                lines += entry(f"{prefix}.{name}", thing)
    lines += ["## What calls return", ""]
    for each in RETURNED:
        lines += entry(each.__name__, each, constructed=False)
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
