"""The backward pass of the disturbance smoother, for a chain without hidden modes or tilts.

Each slice is rebuilt with a shift on the arriving state and on each learning factor's noise. See
`factorgraph.learning.adjoints` for the equations. The states themselves are smoothed only if some
parameter multiplies one.
"""

import functools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from factorgraph.engine import linalg
from factorgraph.engine.program import Access, Edge, Send, Shift
from factorgraph.engine.tree import Array, Spec, Tree
from factorgraph.engine.wiring import Derived, wire
from factorgraph.factor import Factor
from factorgraph.families import Arrays
from factorgraph.layout.sliced.cliques import SliceClique
from factorgraph.layout.sliced.grounding import Grounding, Instance, Slot
from factorgraph.layout.sliced.messages import backward_message, settling
from factorgraph.layout.sliced.slices import Frontier, Slice
from factorgraph.learning import adjoints
from factorgraph.learning.adjoints import Adjoint, shifted, slopes_of, unshifted
from factorgraph.learning.learners import SHIFT
from factorgraph.learning.statistics import rooted
from factorgraph.messages.discrete import Axes, union
from factorgraph.messages.elimination import Factors, Update, solved
from factorgraph.messages.gaussian import Gaussian, stack
from factorgraph.schedules.chain.sends import plates, rules
from factorgraph.schedules.chain.sends.work import Context, SliceWork, part
from factorgraph.schedules.chain.tallies import Tally
from factorgraph.variables import Ref

_PAST = adjoints.Displacement(rules.PAST)


def serves(grounding: Grounding) -> bool:
    """Tell whether all that is hidden is real, and read only by factors that add Gaussian noise."""
    factors = (each.factor for each in grounding.instances if each.reals)
    return all(variable.kind == "real" for variable in grounding.hidden) and all(
        f.has.forward and (f.linear or (f.cov_port and f.has.tangent)) for f in factors
    )


def regressors(tally: Tally) -> tuple[Slot, ...]:
    """Return the hidden slots whose posterior a tally needs."""
    instance, atoms = tally.instance, tally.learner.adjoint_atoms or ()
    read = {each.slot for x in atoms if isinstance(x, Ref) for each in instance.options[x]}
    return tuple(slot for slot in instance.reals if slot in read)


class DisturbancePass:
    """Builds the pass for some tallies, each either `adjoint` or without hidden slots."""

    def __init__(self, context: Context, tallies: Sequence[Tally]) -> None:
        self._context, self._tallies = context, tallies
        self.smooths = any(regressors(tally) for tally in tallies if tally.adjoint)

    def sends(self, phase: Slice) -> list[Send]:
        """Return the backward pass through a slice."""
        active = [tally for tally in self._tallies if phase.steps[0] in tally.instance.steps]
        work = _ShiftedWork(self._context, phase, {x.instance: x for x in active if x.adjoint})
        for clique in phase.cliques:
            self._clique(work, clique)
        known = [x.send(x.learner.occurrence, [None], {}) for x in active if not x.adjoint]
        return work.sends + known

    def start(self, frontier: Frontier) -> Send:
        """Return the send that turns around at the last step, where no shift has any effect."""
        blank = Adjoint(0.0, 0.0, 0.0 if self.smooths else None)
        return wire("turn around", lambda: blank, [], self._stored(frontier))

    def _stored(self, frontier: Frontier, shift: int = 0) -> Access:
        store, n = self._context.store, frontier.size
        matrix = Spec((n, n), float, store.shared)
        like = Adjoint(Spec((n,)), matrix, matrix if self.smooths else None)
        return store.edge("adjoint", frontier, like, 2, Arrays()).at({store.along: Shift(shift)})

    def _clique(self, work: "_ShiftedWork", clique: SliceClique) -> None:
        phase, store = work.phase, self._context.store
        own = [work.tallies[x] for _, x in clique.moves if x in work.tallies]
        n = phase.before.size if clique.carried else 0
        if not (own or n):
            return
        slots, later, source = union(*map(regressors, own)), None, None
        if clique.carried and phase.after.reals:
            later = Derived(Adjoint.settling, self._stored(phase.after))
            if self.smooths:
                source = Derived(lambda m: settling(m.source, ()), store.backward(phase.after))
        past = n * self.smooths
        queried = (rules.PAST,) * bool(past) + slots
        update = work.condition(clique, queried, source, past=past * (source is not None))

        def adjoint(of: Hashable, shift: adjoints.Displacement, size: int, responds: bool) -> Edge:
            rule = functools.partial(_adjoint, shift, size, responds)
            args = [later, *work.conditioned]
            return work.send(f"adjoint({of})", "pull back", rule, args, Arrays())

        if n:
            earlier, found = store.earlier(phase), adjoint("past", _PAST, n, self.smooths)
            rule = functools.partial(_leading, n)
            work.sends.append(wire("pass backward", rule, [found], self._stored(earlier, -1)))
        moments = part(update, "others")
        if past:
            state = part(update, "past") if source else Derived(lambda m: m.part(slice(n)), moments)
            leaving = functools.partial(backward_message, earlier, None)
            work.sends.append(wire("pass backward", leaving, [state], store.backward(earlier, -1)))
        if past and source is None:
            moments = Derived(lambda m: m.part(slice(n, None)), moments)
        spans = linalg.spans({slot: slot.size for slot in slots})
        args: list[Any] = [part(moments, "mean"), part(moments, "cov")]
        belief = work.send("posterior", "factor the covariance", rooted, args, Arrays())
        for tally in own:
            size, needed = tally.learner.size, regressors(tally)
            found = adjoint(
                tally.instance, adjoints.Displacement(tally.instance), size, bool(needed)
            )
            beliefs = {x: Derived(_responding, belief, found, past, spans[x]) for x in needed}
            args = [found, work.levels[tally.instance]]
            work.sends.append(tally.send(tally.learner.disturbed, args, beliefs))


class _ShiftedWork(SliceWork):
    """A slice whose vectors also carry their derivatives by the shifts."""

    def __init__(self, context: Context, phase: Slice, tallies: Mapping[Instance, Tally]) -> None:
        super().__init__(context, phase)
        self.tallies = tallies
        #: The predicted mean of each learning instance, which shows the scale of its values.
        self.levels: dict[Instance, Derived] = {}
        #: The latest conditioning, and its readings, kept vectors and other vectors.
        self.conditioned: Sequence[Tree] = ()

    def send(
        self,
        name: str,
        label: str,
        rule: Callable[..., Tree],
        args: Sequence[Tree],
        view: Any,
        source: Any = None,
    ) -> Edge:
        if rule is rules.update:
            both = super().send(name, label, _update, args, Arrays())
            self.conditioned = [both, *args[:3]]
            return super().send(name, "take the update", operator.itemgetter(0), [both], view)
        if label == "predict" and not source.linear:
            rule = functools.partial(_along_tangent, rule, source)
        return super().send(name, label, rule, args, view, source)

    def _arriving_vectors(self, modes: Axes, state: Any, with_source: bool) -> dict[Hashable, Any]:
        vectors, before = super()._arriving_vectors(modes, state, with_source), self.phase.before
        for slot, span in before.spans.items():
            slopes = {_PAST: np.eye(before.size)[:, span]}
            vectors[slot] = Derived(shifted, vectors[slot], slopes)
        return vectors

    def _predict(
        self, instance: Instance, modes: Axes, vectors: dict[Any, Any], out: Any = None
    ) -> Any:
        return self._with_shifts(super()._predict(instance, modes, vectors, out), [instance])

    def _plate(
        self, plate: plates.Plate, gappy: bool, modes: Axes, vectors: dict[Any, Any]
    ) -> tuple[Any, rules.Reading]:
        residual, reading = super()._plate(plate, gappy, modes, vectors)
        return self._with_shifts(residual, plate.members), reading

    def _with_shifts(self, vector: Any, members: Sequence[Instance]) -> Any:
        """Return the predictions of some instances, end to end, with the learners' shifts."""
        if members[0] not in self.tallies:
            return vector
        n, slopes = self.tallies[members[0]].learner.size, {}
        for i, each in enumerate(members):
            slopes[adjoints.Displacement(each)] = np.eye(n, n * len(members), n * i)
            self.levels[each] = Derived(lambda v, at: v.mean[at : at + n], vector, n * i)
        return Derived(shifted, vector, slopes)


def _update(readings: Any, kept: Any, queried: Any, *rest: Any) -> tuple[Update, Factors]:
    readings = [(unshifted(vector), reading) for vector, reading in readings]
    task = rules.conditioning(readings, [*map(unshifted, kept)], [*map(unshifted, queried)], *rest)
    return solved(task._replace(independent=False))  # the adjoints need the whitener


def _along_tangent(
    rule: Callable[..., Gaussian], factor: Factor, ports: dict[str, Any], *rest: Any
) -> Gaussian:
    """Return a nonlinear factor's prediction, which shifts move along the function's tangent."""
    plain = {k: unshifted(x) if isinstance(x, Gaussian) else x for k, x in ports.items()}
    line = factor.rules.tangent(
        **{k: x for k, x in ports.items() if k not in (factor.child, "line")}
    )
    return shifted(rule(plain, *rest), slopes_of(line))


def _adjoint(
    shift: adjoints.Displacement,
    size: int,
    responds: bool,
    later: Adjoint | None,
    conditioning: tuple[Update, Factors],
    readings: Sequence[tuple[Gaussian, rules.Reading]],
    kept: Sequence[Gaussian],
    others: Sequence[Gaussian],
) -> Adjoint:
    def slope(vectors: Sequence[Gaussian]) -> Array:
        whole = stack(vectors)
        return whole.roots.get(shift, np.zeros((size, whole.size)))

    seen = [x if r.seen is None else x.scaled(np.where(r.seen, 1.0, 0.0)) for x, r in readings]
    slopes = slope(seen), slope(kept), slope(others) if responds else None
    update, factors = conditioning
    return adjoints.pulled_back(factors, update.innovation, later, *slopes)


def _leading(n: int, adjoint: Adjoint) -> Adjoint:
    r, N, D = adjoint
    return Adjoint(r, N, D if D is None else D[..., :n])


def _responding(belief: Gaussian, adjoint: Adjoint, past: int, span: slice) -> Gaussian:
    return shifted(belief, {SHIFT: adjoint.response[..., past:]})[span]
