"""Which messages a page holds, and all its parts put together."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from factorgraph.errors import DataError, FactorGraphError, inner_iterations
from factorgraph.options import require_count
from factorgraph.schedules.debugging import editing
from factorgraph.schedules.debugging.diagnosis import KINDS, Diagnosis
from factorgraph.schedules.debugging.page.graph import PageGraph
from factorgraph.schedules.debugging.page.overview import Overview
from factorgraph.schedules.debugging.page.readings import RunData
from factorgraph.schedules.debugging.page.records import Records
from factorgraph.schedules.debugging.steps import Step
from factorgraph.stepping.cursor import Cursor, Sent
from factorgraph.stepping.sites import Address

#: The most messages in a row that a page holds, and about the most numbers among them.
MOST_STEPS, MOST_NUMBERS = 20_000, 3_000_000
#: How many messages are kept before and after a finding that lies outside that row.
BEFORE, AFTER = 8, 4


def content(
    cursor: Cursor,
    schedule: Any,
    latest: Step | None,
    stops_at: Callable[[Sent], bool],
    diagnose: Callable[[], Diagnosis],
    limit: int,
) -> dict[str, Any]:
    """Return what the page of a run shows, as lists, dicts and arrays. The run does not move.

    `latest` is where it stands, if that is part way, and `stops_at` picks the messages to show.
    """
    require_count(limit, "limit", 1, MOST_STEPS, DataError)
    diagnosis, result, errors = None, None, list[dict[str, Any]]()
    # A run that fails is the one that most needs looking at.
    try:
        diagnosis = diagnose()
        result = _result(cursor, schedule)
    except FactorGraphError as error:
        errors.append({"kind": "error", "text": str(error), "step": None})
    findings, scores = ([], {}) if diagnosis is None else (list(diagnosis), diagnosis.scores)
    readings = RunData.of_stream(cursor) if schedule is None else RunData.of(cursor.problem)
    graph = PageGraph(cursor, readings)
    records = Records(graph, {each.address: each for each in findings})
    marks = [*(each.address for each in findings), *(x.sent.address for x in cursor.edits)]
    begin = (
        () if latest is None or _is_early(cursor, latest, stops_at, limit) else latest.sent.address
    )
    walk = _Walk(cursor, lambda sent: stops_at(sent) or sent.address in marks)
    for address in sorted({begin, *marks}):
        count = limit if address == begin else AFTER + 1
        for step, leap in walk.around(address, 0 if address == begin else BEFORE, count):
            records.add(step, leap)
            if address == begin and records.numbers > MOST_NUMBERS:
                break
    overview = Overview(cursor, schedule, readings, records, findings)
    overview.add(result, scores)
    replaced = (records.index.get(edit.sent.address) for edit in cursor.edits)
    listed = errors + [
        {"kind": "replaced", "text": records.steps[i]["title"], "step": i}
        for i in dict.fromkeys(replaced)
        if i is not None
    ]
    listed += [
        {"kind": x.kind, "text": x.text, "step": records.index.get(x.address)} for x in findings
    ]
    whole = not any("leap" in step for step in records.steps) and walk.finished()
    first = next((each["step"] for each in listed if each["step"] is not None), None)
    return {
        **overview.content(),
        **records.content(),
        "graph": graph.content(0 if first is None else records.steps[first]["time"]),
        "evidence": graph.evidence(),
        "findings": listed,
        "clear": [KINDS[kind][0] for kind in scores if all(x.kind != kind for x in findings)],
        "notes": [*dict.fromkeys(overview.notes)]
        + [_partial(len(records.steps), bool(marks))] * (not whole),
        "here": records.index.get(latest.sent.address, 0) if latest else 0,
    }


class _Walk:
    """Goes through a copy of a run once, leaping over what lies between the stretches wanted."""

    def __init__(self, cursor: Cursor, shown: Callable[[Sent], bool]) -> None:
        self._cursor = twin = cursor.restarted()
        self._shown, self._later = shown, filter(shown, iter(twin.send, None))

    def around(self, address: Address, before: int, count: int) -> Iterator[tuple[Step, bool]]:
        """Yield `count` steps from an address, after up to `before` of its loop's turn.

        Each comes with whether any were left out just before it.
        """
        cursor, lead, leap = self._cursor, deque[Sent](maxlen=before + 1), False
        if cursor.at < address:
            was = cursor.at
            cursor.advance(address[:-1])
            leap = cursor.at != was
            while cursor.at < address and (sent := cursor.send()):
                if self._shown(sent):
                    leap |= len(lead) == lead.maxlen
                    lead.append(sent)
        elif before:
            return
        for sent in itertools.chain(lead, itertools.islice(self._later, count - bool(lead))):
            yield Step(sent, cursor), leap
            leap = False

    def finished(self) -> bool:
        """Tell whether no message is left to show."""
        return next(self._later, None) is None


def _is_early(cursor: Cursor, step: Step, stops_at: Callable[[Sent], bool], limit: int) -> bool:
    """Tell whether a step is in the first half of a page that begins at the run's start."""
    first = itertools.islice(filter(stops_at, iter(cursor.restarted().send, None)), limit // 2)
    return any(sent.address >= step.sent.address for sent in first)


def _result(cursor: Cursor, schedule: Any) -> Any:
    """Return what a run will end with. A stream stays where it is."""
    twin = cursor.fork()
    with inner_iterations():  # the page says whether it converged
        if schedule is not None:
            return editing.result(twin)
        twin.finish()
        return twin.binding.preview(twin.workspace).window


def _partial(count: int, marked: bool) -> str:
    return (
        f"The overview covers the whole run. The page holds {count:,} of its messages"
        f"{', with those around each finding' * marked}. For others, move the run and export again."
    )
