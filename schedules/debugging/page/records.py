"""Each message of a page as the script reads it: tables, pictures, beliefs and links."""

import hashlib
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from factorgraph.engine import tree
from factorgraph.families import Link
from factorgraph.plots.panels import Bars, Bell, Curves, panels
from factorgraph.plots.parts import Part, component, is_block, parts_of
from factorgraph.plots.tables import Sheet, sheets
from factorgraph.schedules.debugging.conditions import CostlyCollapse, Surprising
from factorgraph.schedules.debugging.diagnosis import Finding
from factorgraph.schedules.debugging.page.graph import PageGraph
from factorgraph.schedules.debugging.page.history import History, StepMarginal
from factorgraph.schedules.debugging.steps import Step, named, weighted
from factorgraph.stepping.messages import Message
from factorgraph.stepping.sites import Address
from factorgraph.variables import TIME

#: Up to this many entries, a table's own bars are picture enough.
FEW = 16
#: The conditions that every message is scored by, and the words for a score.
SCORES = {
    "surprising": (Surprising(), "A reading lies {:.3g} standard deviations from its prediction."),
    "collapse": (CostlyCollapse(), "The collapse loses {:.3g} nats."),
}


class Pool(dict[Hashable, int]):
    """Numbers each distinct item, so that the page holds it once."""

    def __missing__(self, item: Hashable) -> int:
        self[item] = len(self)
        return self[item]


class Records:
    """The `steps` of a page, in order. `index` finds one by its address."""

    def __init__(self, graph: PageGraph, findings: Mapping[Address, Finding]) -> None:
        self.graph, self._findings = graph, findings
        self.steps: list[dict[str, Any]] = []
        self.index: dict[Address, int] = {}
        #: How many numbers the tables hold.
        self.numbers = 0
        self._names, self._forms, self._routes, self._keys = Pool(), Pool(), Pool(), Pool()
        self._messages: list[list[Any]] = []
        self._senders: dict[int, int] = {}
        self._history = History(graph)

    def add(self, step: Step, leap: bool) -> None:
        """Record a step. With `leap`, some before it were left out."""
        sent, before = step.sent, step.before
        batch = {dim: step.place.get(dim, 0) for dim in self.graph.problem.batch}
        parts, at = parts_of(step.message), {**step.position, **batch}
        times = [link.at[TIME] for link in step.links if TIME in link.at]
        time = int(step.position.get(TIME, times[0] if times else 0))
        ends = [self.graph.ends(step, x, time) for x in self._links(step, parts)]
        route = list(dict.fromkeys(end for own in ends for end in own))
        reads = [self._read(*each) for each in named(sent.reads, step.position)]
        gives = [
            (self._names[name], self._message(message, None if k else parts))
            for k, (name, message) in enumerate(named(sent.writes, step.position))
        ]
        self._senders |= {number: len(self.steps) for _, number in gives}
        if leap:
            self._history.forget()
        if before is not None:
            parts = parts_of(weighted(step.message, before))
        said = self._history.add(len(self.steps), step, parts, ends, at)
        self.numbers += sum(10 + each.marginal.values.size for each in said)
        arguments, block = (sent.site.send, sent.inputs, sent.result), is_block(step.message)
        scores = {kind: own.score(*arguments) for kind, (own, _) in SCORES.items()}
        record = {
            "title": step.title,
            "head": self._names[f"{step.sender} \N{RIGHTWARDS ARROW} {step.receiver}"],
            "where": ", ".join(filter(None, [step.pass_name, step.where])),
            "rule": self._names[step.rule],
            "edge": self._names[step.edge],
            "route": self._routes[tuple(end.since(time) for end in route)],
            **{"at": at, "time": time, "reads": reads, "gives": gives},
        }
        optional = {
            "leap": leap,
            "member": ",".join(map(str, batch.values())),
            "block": block and bool(said),
            "beliefs": [self._belief(each) for each in said],
            "readings": self.graph.beside(route, time, at),
            "panels": None if block else self._panels(parts, before, said, at),
            "scored": [kind for kind, score in scores.items() if score > 0],
            "flags": self._flags(step, scores),
        }
        self.index[sent.address] = len(self.steps)
        self.steps.append(record | {key: value for key, value in optional.items() if value})

    def tables(self, parts: Mapping[str, Part]) -> list[Any]:
        """Return each table of a message, as the number of its form and its values."""
        found = sheets(parts)
        self.numbers += sum(sheet.values.size for sheet in found)
        return [
            (self._forms[x.title, x.rows, x.columns, x.chosen, x.note], x.values) for x in found
        ]

    def content(self) -> dict[str, Any]:
        """Return the steps, and the lists that they point into."""
        forms: list[Any] = list(self._forms)
        fields = [name for name in Sheet._fields if name != "values"]
        return {
            "steps": self.steps,
            "messages": self._messages,
            "forms": [dict(zip(fields, form, strict=True)) for form in forms],
            "names": list(self._names),
            "routes": list(self._routes),
        }

    def _links(self, step: Step, parts: Mapping[str, Part]) -> Sequence[Link]:
        """Return a step's links. One that has none is placed by its axes, or by its inputs."""
        variables = self.graph.problem.template.variables
        if step.links:
            learned = step.receiver in variables and variables[step.receiver].kind == "random"
            return (
                [step.links[0]._replace(variable=step.receiver, at={})] if learned else step.links
            )
        axes = [axis for part in parts.values() for axis in part.axes]
        texts = [text for axis in axes for text in (axis.name, *axis.labels[:64])]
        stems = (text.partition("[")[0].removesuffix(".next") for text in texts)
        names = [name for name in stems if name in variables]
        if not names:
            inside = (read.edge.name.partition("(")[2][:-1] for read in step.sent.reads)
            names = [name for text in inside for name in text.split(", ") if name in variables]
        return [Link(None, {}, name, step.position) for name in dict.fromkeys(names)]

    def _read(self, name: str, message: Message) -> list[int]:
        """Return the numbers of an input's name, of the input, and of any step that gave it."""
        number = self._message(message)
        sender = [self._senders[number]] if number in self._senders else []
        return [self._names[name], number, *sender]

    def _message(self, message: Message, parts: Mapping[str, Part] | None = None) -> int:
        """Return the number of a message, which is labelled only when it is first met."""
        edge, digest = message.edge, hashlib.blake2b(digest_size=12)
        for leaf in tree.leaves(message.value):
            digest.update(np.asarray(leaf).tobytes())
        # Equal arrays may read differently at another place, if they are stored or have a view.
        viewed = edge.view is not None and message.family is not edge.view
        where = [message.place.get(dim) for dim in edge.dims or (message.place if viewed else ())]
        number = self._keys[edge.name, id(edge.view), str(where), digest.digest()]
        if number == len(self._messages):
            self._messages.append(self.tables(parts or parts_of(message.dataset())))
        return number

    def _belief(self, said: StepMarginal) -> dict[str, Any]:
        own = said.marginal
        found = {"name": own.name, "real": own.real, "cases": self._names[own.cases]}
        found |= {"values": own.values, "variable": said.end.variable}
        found |= {} if said.believed else {"factor": said.end.factor}
        return found | ({"before": said.before.where} if said.before else {})

    def _panels(
        self,
        parts: Mapping[str, Part],
        before: Any,
        said: Sequence[StepMarginal],
        at: Mapping[str, int],
    ) -> list[dict[str, Any]]:
        if before is None:
            olds = (each.before.marginal for each in said if each.before)
            earlier = {x.name: [Bell("", *row) for row in x.values] for x in olds if x.real}
        else:
            earlier = {x.title: x.bells for x in panels(parts_of(before)) if isinstance(x, Curves)}
        return [
            self._curves(panel, earlier.get(panel.title, []), self._reading(parts, panel, at))
            if isinstance(panel, Curves)
            else self._chart(panel)
            for panel in panels(parts)
            if isinstance(panel, Curves) or len(panel.labels) > FEW
        ]

    def _reading(self, parts: Mapping[str, Part], panel: Curves, at: Mapping[str, int]) -> float:
        """Return what was read of the component that some curves are about, or NaN."""
        for axis in parts["peak" if panel.likelihood else "mean"].axes[-1:]:
            values = self.graph.readings.at(axis.name, at)
            if values is not None and values.shape == (len(axis.labels),):
                return next(x for k, x in enumerate(values) if component(axis, k) == panel.title)
        return np.nan

    def _curves(self, panel: Curves, earlier: Sequence[Bell], reading: float) -> dict[str, Any]:
        return {
            "title": "likelihood of " * panel.likelihood + panel.title,
            "labels": self._names[tuple(bell.label for bell in panel.bells)],
            "bells": np.array([bell[1:] for bell in panel.bells]),
            "before": np.array([bell[1:] for bell in earlier]),
            "reading": np.array([reading]),
            **{"likelihood": panel.likelihood, "note": panel.note},
        }

    def _chart(self, panel: Any) -> dict[str, Any]:
        found = {
            "title": panel.title,
            "labels": self._names[tuple(panel.labels)],
            "note": panel.note,
        }
        if isinstance(panel, Bars):
            kind = "shares" if panel.layers else "bars"
            return found | {"kind": kind, "names": panel.layers, "values": panel.heights}
        mean, sd = panel.mean, panel.std
        band = np.c_[mean, sd, mean - 2 * sd, mean + 2 * sd]
        return found | {"kind": "band", "names": [], "values": band}

    def _flags(self, step: Step, scores: Mapping[str, Any]) -> list[tuple[str, str]]:
        found = {
            kind: words.format(float(scores[kind]))
            for kind, (condition, words) in SCORES.items()
            if scores[kind] > condition.level
        }
        if finding := self._findings.get(step.sent.address):
            found[finding.kind] = finding.text
        if step.replaced:
            found["replaced"] = "This message was given by run.replace, in place of its rule's."
        return list(found.items())
