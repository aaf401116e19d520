"""``factorgraph infer FILE``: marginals, the most probable states or the evidence's probability."""

import argparse
import json
import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from factorgraph import schedules
from factorgraph.errors import (
    DataError,
    FactorGraphError,
    TooLargeError,
    UnknownNameError,
    inner_iterations,
)
from factorgraph.graph import Graph
from factorgraph.models.exchange.files import CASE, read, read_evidence
from factorgraph.schedules.inference import infer, most_probable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Describe the sub-command's arguments."""
    parser.add_argument("file", help="a .bif, .xmlbif, .net, .xdsl or .uai model, perhaps gzipped")
    repeated: dict[str, Any] = {"action": "extend", "nargs": "+", "default": []}
    parser.add_argument("-e", "--evidence", metavar="NAME=STATE", help="what was seen", **repeated)
    parser.add_argument("--evidence-file", metavar="FILE", help="a UAI evidence file")
    parser.add_argument("-q", "--query", metavar="NAME", help="print only these", **repeated)
    task = parser.add_mutually_exclusive_group()
    task.add_argument("--map", action="store_true", help="print the jointly most probable states")
    task.add_argument("--probability", action="store_true", help="print that of the evidence")
    parser.add_argument("--schedule", choices=["exact", "loopy"], default="exact")
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")


def run(args: argparse.Namespace) -> int:
    """Print the answer, and return the exit status: 0, or 1 after an error."""
    try:
        graph = read(args.file)
        names = [graph[name].name for name in args.query or graph.variables]
        with inner_iterations() as unconverged:
            answers = [_answer(args, graph, data, names) for data in _cases(args, graph)]
    except FactorGraphError as error:
        message = str(error)
        if isinstance(error, TooLargeError):
            message = message.replace("schedules.Loopy()", "--schedule loopy")
        print(f"factorgraph infer: {message}", file=sys.stderr)
        return 1
    if unconverged:
        print(
            "factorgraph infer: The messages did not converge. Try --schedule exact.",
            file=sys.stderr,
        )
    if args.json:
        print(json.dumps(answers if len(answers) > 1 else answers[0], indent=1))
    else:
        print("\n\n".join(map(_table, answers)))
    return 0


def _cases(args: argparse.Namespace, graph: Graph) -> list[dict[str, Any]]:
    data = read_evidence(args.evidence_file, graph) if args.evidence_file else {}
    count = max((each.sizes[CASE] for each in data.values() if hasattr(each, "sizes")), default=0)
    cases = [{name: each.values[i] for name, each in data.items()} for i in range(count)] or [data]
    for pair in args.evidence:
        name, equals, text = pair.partition("=")
        if not equals:
            raise DataError(f"Evidence is written NAME=STATE, not {pair!r}.")
        states = {str(label): label for label in graph[name].labels}
        if text not in states:
            raise UnknownNameError("state", text, states, f" in {name!r}")
        for case in cases:
            if case.get(name) not in (None, states[text]):
                raise DataError(f"The evidence gives {name!r} two states. Keep one.")
            case[name] = states[text]
    return cases


def _answer(
    args: argparse.Namespace, graph: Graph, data: dict[str, Any], names: Sequence[str]
) -> dict[str, Any]:
    schedule = getattr(schedules, args.schedule.title())()
    result: Any = (most_probable if args.map else infer)(graph, data, schedule)
    found: dict[str, Any] = {}
    if args.map:
        found["map"] = {name: result[name].item() for name in names}
        found["log_weight"] = result.log_weight
    else:
        if not args.probability:
            found["marginals"] = {
                name: dict(zip(graph[name].labels, np.asarray(result[name]).tolist(), strict=True))
                for name in names
            }
        found["log_evidence"] = log = result.log_evidence
        found["log10_evidence"] = log / math.log(10)
        if abs(log) < 700:  # or else a float cannot hold it
            found["probability"] = math.exp(log)
    return {**found, "exact": bool(result.exact), "converged": bool(result.converged)}


def _table(answer: dict[str, Any]) -> str:
    rows: list[tuple[Any, ...]] = []
    if "map" in answer:
        rows = [("variable", "state"), *answer["map"].items(), ()]
    if "marginals" in answer:
        each = answer["marginals"].items()
        lines = [(name, state, f"{p:.6g}") for name, probs in each for state, p in probs.items()]
        rows = [("variable", "state", "probability"), *lines, ()]
    totals = [
        (
            key.replace("_", " "),
            f"{value:.9g}" if isinstance(value, float) else ["no", "yes"][value],
        )
        for key, value in answer.items()
        if not isinstance(value, dict)
    ]
    return "\n".join([*_aligned(rows), *_aligned(totals)])


def _aligned(rows: Sequence[Sequence[Any]]) -> list[str]:
    columns = zip(*filter(None, rows), strict=True)
    widths = [max(len(str(cell)) for cell in column) for column in columns]
    return ["  ".join(map(str.ljust, map(str, row), widths)).rstrip() for row in rows]
