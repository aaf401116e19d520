"""Further passes of a smoother, which match moments again in the light of later readings.

A filter fits each count's Gaussian under the belief so far, which may be vague. Going back gives
what the later readings say about the count's rate: its smoothed belief over its filtered one. The
next forward pass fits the Gaussian under both. That is expectation propagation along the chain.

Readings with heavy tails are first given weights, as in reweighted least squares, because moments
that are matched around an outlier stay there.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from factorgraph.engine import tree
from factorgraph.engine.linalg import spans
from factorgraph.engine.program import Edge, Repeat, Send, Step
from factorgraph.engine.tree import Array, Spec
from factorgraph.engine.wiring import Derived, wire
from factorgraph.engine.workspace import Workspace
from factorgraph.errors import warn_unconverged
from factorgraph.factor import Factor
from factorgraph.families import Arrays, scalar
from factorgraph.labels import Axis
from factorgraph.layout.sliced.grounding import Instance
from factorgraph.layout.sliced.messages import Joint, shape
from factorgraph.layout.sliced.slices import Query, Slice
from factorgraph.learning.statistics import rooted
from factorgraph.messages.discrete import Axes
from factorgraph.messages.sources import FAINT, Ahead, marginals
from factorgraph.schedules.chain.binding import ChainBinding, refines
from factorgraph.schedules.chain.sends import backward, plates
from factorgraph.schedules.chain.sends.forward import ForwardWork
from factorgraph.schedules.collapse import Collapse

#: The dimension of the further passes, and their greatest number.
REFINEMENT, MOST_PASSES = "pass of refinement", 60
#: Weights, and then moments, have settled once no belief moves by so many standard deviations.
WEIGHTS_SETTLED, SETTLED = 0.3, 0.01
#: One pass is enough for counts if the filter leaves no log rate or logit a larger variance.
NARROW = 0.25
#: The most passes that find weights, and the number that match moments before damping sets in.
MOST_WEIGHTINGS, UNDAMPED = 20, 3

#: Instances whose moments are matched together, and the modes of their clique.
Matched = tuple[tuple[Instance, ...], Axes]


class PassCount(NamedTuple):
    """The number of `passes` so far, and how many of them have `matched` moments."""

    passes: Array
    matched: Array


class Refinement:
    """The edges and passes for a planned chain's factors that have a `reweighted` rule.

    Each forward pass replaces the evidence, which ends as that of expectation propagation.
    """

    def __init__(self, binding: ChainBinding) -> None:
        self._binding, self._edges = binding, dict[Matched, tuple[Edge, Edge]]()
        moves = {phase.steps: _moves(phase, binding.context.collapse) for phase in binding.phases}
        self._matched = {steps: [*each] for steps, each in moves.items()}
        kinds = {key: kind for each in moves.values() for key, kind in each.items()}
        heavy = {k for k, kind in kinds.items() if kind == "tilt" and k[0][0].factor.heavy_tailed}
        self._weighs, own = bool(heavy), binding.arrangement.dims(False)
        like: Any = PassCount(Spec(), Spec())
        view = Arrays(
            lambda x: {k: binding.context.store.labels.array(v, ()) for k, v in x._asdict().items()}
        )
        self._progress = Edge("progress", like, own, fill=0.0, view=view)
        self._change = Edge("largest change", Spec(), own, fill=0.0, view=scalar("change"))
        self.settled = Edge("settled", Spec((), bool), own, view=scalar("settled", np.asarray))
        binding.sizes[REFINEMENT], dims = MOST_PASSES, binding.arrangement.dims(True)
        for key in kinds:
            (first, *others), modes = key
            n = (1 + len(others)) * first.factor.ports[first.factor.child or ""].size
            view = Arrays(functools.partial(self._parts, modes, Axis("argument", range(n))))
            like = dict.fromkeys(Ahead._fields[:-1], Spec((*shape(modes), n)))
            ahead = Edge(f"ahead of {first}", like, dims, fill=0.0, view=view)
            like = dict.fromkeys(["mean", "var"], like["at"])
            self._edges[key] = ahead, Edge(f"filtered {first}", like, dims, view=view)
            weighed = self._weighs and first.factor.heavy_tailed
            matching = Derived(lambda x: x.matched, self._progress) if weighed else 1.0
            binding.context.ahead[key] = Derived(
                lambda x, m: Ahead(**x, matching=m), ahead, matching
            )

    def __bool__(self) -> bool:
        return bool(self._edges)

    def passes(
        self, first: Callable[[Slice], ForwardWork], smoother: backward.Smoother
    ) -> list[Step]:
        """Return the `first` forward pass, and the loop that goes back and then forward again."""
        binding, context = self._binding, replace(self._binding.context, draws=None)

        def forth(phase: Slice) -> list[Send]:
            work = ForwardWork(context, phase)
            work.finish(binding.evidence.at())
            return work.sends + self.records(work)

        def begin(phase: Slice) -> list[Send]:
            return (work := first(phase)).sends + self.records(work)

        body = binding.turn(context)
        body += binding.sweep(lambda phase: self.back(phase, smoother), reverse=True)
        body += [self.judge(), *binding.sweep(forth)]
        return [*binding.sweep(begin), Repeat(REFINEMENT, body, until=self.settled)]

    def records(self, work: ForwardWork) -> list[Send]:
        """Return the sends that keep the moments that a slice's forward pass has matched."""
        return [
            wire("record", _moments, [work.tilts[x[0]]], self._edges[x][1], bookkeeping=True)
            for x in self._matched[work.phase.steps]
        ]

    def back(self, phase: Slice, smoother: backward.Smoother) -> list[Send]:
        """Return the backward pass through a slice, which finds what the later readings say."""
        queries = tuple(self._query(phase, each) for each in self._matched[phase.steps])
        context = replace(self._binding.context, draws=None)
        return backward.smoothed(context, replace(phase, queries=queries), smoother)

    def judge(self) -> Send:
        """Return the send that follows each backward pass, and tells whether it is the last."""
        rule, state = functools.partial(_judge, self._weighs), (self._progress, self._change)
        return wire("check", rule, state, (*state, self.settled), bookkeeping=True)

    def restart(self, phase: Slice) -> Send:
        """Return the send that forgets earlier passes through a slice, for a stream's update."""
        edges = [self._progress, *(self._edges[x][0] for x in self._matched[phase.steps])]
        zeros = [tree.apply(lambda _: 0.0, edge.like) for edge in edges]
        return wire("start afresh", lambda: zeros, [], edges, bookkeeping=True)

    def converged(self, workspace: Workspace) -> bool:
        """Tell whether a finished run has settled, and warn if not."""
        if not (settled := bool(workspace[self.settled].all())):
            self.warn()
        return settled

    @staticmethod
    def warn() -> None:
        """Say that the passes ran out before they settled."""
        cure = "The beliefs may have two humps, which schedules.Particles() can hold."
        warn_unconverged("ForwardBackward", cure)

    def _query(self, phase: Slice, key: Matched) -> Query:
        (members, modes), (ahead, filtered) = key, self._edges[key]
        first, port_inputs = members[0], self._binding.port_inputs
        places = spans({slot: slot.size for slot in first.reals})

        def look_ahead(belief: Edge, _: Edge | None) -> list[Send]:
            whole = Derived(_rooted, belief)
            vectors = {slot: Derived(lambda x, at=at: x[at], whole) for slot, at in places.items()}
            ports = plates.ports(port_inputs, members, modes, vectors)
            rule = functools.partial(_ahead, first.factor)
            weights = Derived(lambda joint: joint.weights and joint.weights.values, belief)
            args = [ports, weights, filtered, ahead, self._progress, self._change]
            return [wire("look ahead", rule, args, (ahead, self._change), source=first.factor)]

        return Query(str(first), first.reals, modes, phase.steps, look_ahead)

    def _parts(self, modes: Axes, along: Axis, message: dict[str, Array]) -> dict[str, Any]:
        labels = self._binding.context.store.labels
        return {name: labels.array(array, modes, along) for name, array in message.items()}


def _moves(phase: Slice, collapse: Collapse) -> dict[Matched, str]:
    """Return the kind of each move that matches moments, unless its modes change their meaning."""
    return {
        (plates.members(subject), clique.modes): kind
        for clique in phase.cliques
        if refines(clique, collapse)
        for kind, subject in plates.moves(clique, phase.after.reals if clique.carried else ())
        if kind in ("tilt", "correct") and subject.factor.has.reweighted
    }


def _moments(tilt: Any) -> dict[str, Array]:
    return dict(zip(("mean", "var"), marginals(tilt.about), strict=True))


def _rooted(joint: Joint) -> Any:
    assert joint.moments is not None
    return rooted(joint.moments.mean, joint.moments.cov)


def _ahead(
    factor: Factor,
    ports: dict[str, Any],
    weights: Array,
    filtered: dict[str, Array],
    old: dict[str, Array],
    progress: PassCount,
    largest: Array,
) -> tuple[dict[str, Array], Array]:
    """Divide the smoothed belief about an argument by the filtered one, unless that is certain.

    Also return the largest change so far in a smoothed belief.
    """
    (mean, var), before = marginals(factor.rules.argument(**ports)), filtered["var"]
    unsure = (before > 1e-18 * mean * mean + 1e-190) & (var > 0)
    slope, precision = (mean - filtered["mean"]) / before, 1 / var - 1 / before
    precision = np.where(abs(precision) * var > FAINT, precision, 0.0)  # or it may be round-off
    step, kept = mean - old["at"], 1 - 1 / np.sqrt(np.maximum(progress.matched - UNDAMPED, 1.0))
    slope = slope + kept * (old["slope"] - old["precision"] * step - slope)
    precision = precision + kept * (old["precision"] - precision)
    change = np.maximum(abs(step) / np.sqrt(var), abs(np.sqrt(old["spread"] / var) - 1))
    if factor.counts:  # there is nothing to compare the first pass with
        change = np.where(progress.passes == 0, SETTLED * before / NARROW, change)
    change = np.where(unsure, change * (1.0 if weights is None else weights[..., None]), 0.0)
    slope, precision = (np.where(unsure, x, 0.0) for x in (slope, precision))
    new = {"at": mean, "spread": var, "slope": slope, "precision": precision}
    return new, np.maximum(largest, change.max())


def _judge(weighs: bool, progress: PassCount, change: Array) -> tuple[PassCount, Array, Array]:
    """Count a pass, start measuring anew, and tell whether the beliefs have settled."""
    passes, matched = progress
    weighed = (matched > 0) | (change < WEIGHTS_SETTLED) | (passes >= MOST_WEIGHTINGS)
    after = PassCount(passes + 1, matched + (weighed | (not weighs)))
    return after, np.zeros(()), ((matched > 0) | (not weighs)) & ~(change >= SETTLED)
