"""What the two passes leave, gathered into flat arrays of marginals or of joint beliefs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from factorgraph.messages import rows
from factorgraph.messages.gaussian import Moments
from factorgraph.schedules.junction.evidence import Evidence
from factorgraph.schedules.junction.gaussian.forest import GaussianClique
from factorgraph.schedules.junction.gaussian.passes import Beliefs
from factorgraph.schedules.junction.plan import TreePlan
from factorgraph.schedules.junction.tree import Scope


class FlatBeliefs(NamedTuple):
    """Arrays with a first axis for the batch, of length one where its members share them.

    As marginals, `probs` and `mean` run over all cells, and `cov` and `free` are laid out by
    `GaussianForest.block_starts`. As joint beliefs they are what `Question.belief` takes.
    """

    probs: Any
    mean: Any = None
    cov: Any = None
    free: Any = None


def marginals(
    plan: TreePlan, evidence: Evidence, answers: np.ndarray, beliefs: Beliefs
) -> FlatBeliefs:
    """Return the belief about every site, given the tree's normalised `answers`."""
    layout, batch = plan.layout, len(answers)
    probs, (hidden, known, firsts) = np.zeros((batch, layout.cells)), plan.cells
    probs[:, hidden] = answers[:, : len(hidden)]
    probs[np.arange(batch)[:, None], firsts + evidence.states[:, known]] = 1.0
    if plan.forest is None:
        return FlatBeliefs(probs)
    shape = (1 if plan.forest.shared else batch, plan.forest.block_starts[-1])
    mean, cov, free = evidence.readings.copy(), np.zeros(shape), None
    for clique, weights, moments in beliefs:
        link = rows.Embedding(np.arange(clique.count), (1,) * len(clique.modes))
        own = rows.narrowed(link, weights, moments)[1] if clique.modes else moments
        i, j, places = plan.forest.blocks[clique]
        mean[:, clique.cells[: clique.count]] = own.mean[:, : clique.count]
        cov[:, places] = own.cov[:, i, j]
        if own.free is not None:
            free = np.zeros(shape) if free is None else free
            free[:, places] = own.free[:, i, j]
    mean += evidence.origin(layout, plan.pattern)
    return FlatBeliefs(probs, mean, cov, free)


def joints(
    plan: TreePlan, evidence: Evidence, answers: np.ndarray, beliefs: Beliefs
) -> list[FlatBeliefs]:
    """Return the joint beliefs about each array of sites that the plan was `asked`."""
    every, first, found = plan.asked or (), 0, []
    cliques = list(beliefs) if len(every) > 1 else beliefs
    for asked in every:
        questions, first = plan.questions[first : first + len(asked)], first + len(asked)
        found.append(_joint(plan, evidence, answers, iter(cliques), asked, questions))
    return found


def _joint(
    plan: TreePlan,
    evidence: Evidence,
    answers: np.ndarray,
    beliefs: Beliefs,
    asked: np.ndarray,
    questions: Sequence[tuple[Scope, Scope]],
) -> FlatBeliefs:
    """Return the joint belief about each row of some sites, whose hidden ones are `questions`."""
    layout, batch, discrete = plan.layout, len(answers), plan.layout.discrete[asked[0]]
    shape = (batch, len(asked), *layout.size[asked[0, discrete]])
    probs = np.zeros(shape)
    blocks = [layout.cells_at(column) for column in asked[:, ~discrete].T]
    cells = np.concatenate([np.zeros((len(asked), 0), int), *blocks], 1)
    hidden = ~plan.pattern.known_cells[cells]
    mean = np.zeros((*shape, cells.shape[1]))
    cov, free = np.zeros((2, *mean.shape, cells.shape[1]))
    mean[...] = np.expand_dims(evidence.readings[:, cells], tuple(range(2, len(shape))))

    def record(some: list[int], weights: np.ndarray, moments: Moments | None, held: Any) -> None:
        """Fill in rows with the same hidden modes, from the moments of the cells `held`."""
        modes, named = questions[some[0]][1], asked[some[0], discrete].tolist()
        indices: Any = np.indices((*weights.shape, 1), sparse=True)
        members, *grid = indices
        at = [
            grid[modes.index(site)] if site in modes else evidence.states[members, column]
            for site, column in zip(named, asked[some][:, discrete].T, strict=True)
        ]
        probs[(members, some, *at)] = weights[..., None]
        if moments is None:
            return
        grid = list(np.indices(shape[2:], sparse=True))
        columns = np.searchsorted(held, cells[some]).clip(max=len(held) - 1)
        own = np.expand_dims(hidden[some], tuple(range(1, 1 + len(named))))
        vector = (columns,), own
        matrix = (columns[..., None], columns[:, None]), own[..., None] & own[..., None, :]
        for into, part, (place, unknown) in zip(
            (mean, cov, free), moments, (vector, matrix, matrix), strict=True
        ):
            if part is not None:
                lead = np.arange(len(part)).reshape(-1, *[1] * len(named))
                by_state = part[(lead, *(grid[named.index(mode)] for mode in modes))]
                found = np.moveaxis(by_state[(..., *place)], 1 + len(named), 1)
                into[:, some] = np.where(unknown, found, into[:, some])

    waiting: dict[GaussianClique | None, dict[Scope, list[int]]] = {}
    for row, key in enumerate(np.where(plan.pattern.known[asked], -1, asked)[:, discrete].tolist()):
        home = plan.forest.home(reals) if (reals := questions[row][0]) and plan.forest else None
        waiting.setdefault(home, {}).setdefault(tuple(key), []).append(row)
    for some in waiting.pop(None, {}).values():
        leaf = plan.question_leaves.get(questions[some[0]][1])
        record(some, plan.answer(answers, leaf), None, None)
    for clique, weights, moments in beliefs if waiting else ():
        for some in waiting.get(clique, {}).values():
            held = np.unique(cells[some][hidden[some]])
            link = clique.link(held, questions[some[0]][1])
            record(some, *rows.narrowed(link, weights, moments), held)
    if discrete.all():
        return FlatBeliefs(probs)
    origin = evidence.origin(layout, plan.pattern)[:, cells]
    mean += np.expand_dims(origin, tuple(range(2, len(shape))))
    return FlatBeliefs(probs if discrete.any() else None, mean, cov, free if free.any() else None)


def joined(parts: Sequence[FlatBeliefs]) -> FlatBeliefs:
    """Return the results for the parts of a batch as one."""
    if len(parts) == 1:
        return parts[0]
    counts = [len(part.probs if part.mean is None else part.mean) for part in parts]

    def join(arrays: Sequence[Any]) -> Any:
        like = next((array for array in arrays if array is not None), None)
        if like is None:
            return None
        pairs = zip(arrays, counts, strict=True)
        return np.concatenate(
            [np.broadcast_to(0.0 if x is None else x, (n, *like.shape[1:])) for x, n in pairs]
        )

    return FlatBeliefs(*map(join, zip(*parts, strict=True)))
