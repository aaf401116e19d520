"""A plan spelled out as a `Program`, one send a message, to be printed and stepped.

The sends call the rules that a straight run does, on one member of the batch at a time.
"""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from factorgraph.engine.program import Edge, Program, Send, scanned
from factorgraph.engine.runner import Runner
from factorgraph.engine.tree import Spec, Tree, apply
from factorgraph.engine.workspace import Workspace
from factorgraph.errors import abridged
from factorgraph.layout.flat import names
from factorgraph.messages import rows
from factorgraph.messages.gaussian import Moments
from factorgraph.messages.rows import Conditional, Rows
from factorgraph.schedules.junction.evidence import Evidence
from factorgraph.schedules.junction.families import (
    CliqueFamily,
    SiteNaming,
    belief_family,
    rows_family,
)
from factorgraph.schedules.junction.gaussian.forest import GaussianClique
from factorgraph.schedules.junction.plan import Loaded, TreePlan
from factorgraph.schedules.junction.tree import Contraction


class InterpretedRunner(Runner):
    """Runs in NumPy. Compiling send by send would take longer the larger the graph."""

    def run(self, workspace: Workspace, compiled: bool | None = None) -> bool:
        """Run the whole program, a message at a time."""
        return super().run(workspace, False)


class Sends:
    """The edges and sends of a plan. `batch` names the loop over the batch, if there is one."""

    def __init__(self, plan: TreePlan, batch: str, by_max: bool) -> None:
        self.plan, self.by_max, self.dims = plan, by_max, (batch,) * bool(batch)
        tree, forest = plan.tree, plan.forest.ordered if plan.forest else []
        self._answers, self._naming = set(tree.answers), SiteNaming(plan.layout)
        self._used = Counter[str]()
        self.tables = [self._table(number) for number in range(len(tree.scopes))]
        self.own = {
            f: self._rows("factors", f, f.own + f.shared, f.cells, f.height) for f in forest
        }
        self.messages = {
            f: self._rows("inward", f, f.shared, f.cells[f.count :], len(f.cells) - f.count)
            for f in forest
        }
        self.conditionals = {clique: self._conditional(clique) for clique in forest}
        self.moments = {clique: self._moments(clique) for clique in forest}
        sends = [self._eliminate(clique) for clique in forest]
        for root, leaf in plan.root_leaves.items():
            label = f"weigh by the evidence of {self._names(root.own)}"
            reads = [self.messages[root]]
            sends.append(Send(label, _weights, reads, self.tables[leaf], pass_name="inward"))
        sends += [self._contract(each, "inward") for each in tree.inward]
        if not by_max:
            sends += [self._contract(each, "outward") for each in tree.outward]
            above = {
                c: (f, link) for f in forest for c, link in zip(f.children, f.links, strict=True)
            }
            sends += [self._spread(clique, above.get(clique)) for clique in reversed(forest)]
        self.runner = InterpretedRunner(Program(scanned(self.dims, sends)))

    def load(self, evidence: Evidence) -> Workspace:
        """Return a workspace that holds every factor's table or rows."""
        plan, batch = self.plan, len(evidence.states)
        lead = (batch,) * len(self.dims)
        leaves = [np.moveaxis(x, -1, 0) for x in plan.tables.split(plan.leaves.load(evidence))]
        given: dict[Edge, Tree] = dict(zip(self.tables, [*leaves, np.zeros(batch)], strict=False))
        if plan.forest:
            given |= zip(self.own.values(), plan.forest.own_rows(evidence, False), strict=True)
        given = {
            edge: apply(lambda x, like: x.reshape(lead + like.shape), message, edge.like)
            for edge, message in given.items()
        }
        return self.runner.workspace(dict.fromkeys(self.dims, batch), given)

    def loaded(self, evidence: Evidence, workspace: Workspace) -> Loaded:
        """Return the leaves of a finished run."""
        logs = self.plan.leaves.load(evidence)
        messages = [self._read(workspace, self.messages[root]) for root in self.plan.root_leaves]
        self.plan.fill(logs, [each.log_scale.reshape(len(logs), -1) for each in messages])
        constant = [t for t, scope in enumerate(self.plan.leaves.scopes) if not scope]
        conditionals = {f: self._read(workspace, edge) for f, edge in self.conditionals.items()}
        return Loaded(
            evidence, conditionals, logs, logs[:, self.plan.leaves.starts[constant]].sum(1)
        )

    def posteriors(self, workspace: Workspace) -> tuple[np.ndarray, np.ndarray]:
        """Return a finished run's log total and answers, as `TreeTables.posteriors` does."""
        tree = self.plan.tree
        return self._joined(workspace, tree.roots).sum(1), self._joined(workspace, tree.answers)

    def inward(self, workspace: Workspace) -> np.ndarray:
        """Return a finished run's leaves and inward messages, as `TreeTables.inward` does."""
        return self._joined(workspace, range(self.plan.tree.one + 1 + len(self.plan.tree.inward)))

    def beliefs(self, workspace: Workspace) -> Iterator[tuple[GaussianClique, np.ndarray, Moments]]:
        """Yield a finished run's belief in each Gaussian clique, as `passes.outward` does."""
        for clique, edge in self.moments.items():
            probs, (mean, cov, free) = self._read(workspace, edge)
            lead = slice(1 if self.plan.forest and self.plan.forest.shared else None)
            yield clique, probs, Moments(mean, cov[lead], free[lead] if free.any() else None)

    def _read(self, workspace: Workspace, edge: Edge) -> Any:
        """Return all of a Gaussian edge's messages, with the batch as their first axis."""
        return apply(lambda x, like: x.reshape(len(x), *like.shape[1:]), workspace[edge], edge.like)

    def _joined(self, workspace: Workspace, tables: Sequence[int]) -> np.ndarray:
        batch = max([1, *workspace.sizes.values()])
        edges = [self.tables[table] for table in tables]
        found = [workspace[e] if e in workspace.arrays else np.zeros(batch) for e in edges]
        return np.concatenate([np.empty((batch, 0)), *(x.reshape(batch, -1) for x in found)], 1)

    def _names(self, sites: Sequence[int]) -> str:
        return abridged(sites, 8, self.plan.layout.name)

    def _table(self, number: int) -> Edge:
        tree = self.plan.tree
        scope = tree.scopes[number]
        kind = "inward" if number <= tree.one + len(tree.inward) else "outward"
        kind = "table" if number <= tree.one else "belief" if number in self._answers else kind
        like = Spec(self.plan.tables.shape(number))
        name = f"{kind}({self._names(scope)})" if number != tree.one else "1"
        if number < tree.one and (instance := self.plan.leaves.instance(number)):
            name = names.written(*instance)
        return Edge(self._unique(name), like, self.dims, view=CliqueFamily(self._naming, scope))

    def _unique(self, name: str) -> str:
        self._used[name] += 1
        return name if self._used[name] == 1 else f"{name} #{self._used[name]}"

    def _rows(
        self, kind: str, clique: GaussianClique, sites: list[int], cells: Any, height: int
    ) -> Edge:
        lead, view = (1, *clique.shape), rows_family(self._naming, clique.modes, cells)
        matrix = Spec((*lead, height, len(cells) + 1))
        like = Rows(matrix, matrix, Spec((*lead, height), int), Spec((*lead, 1)))  # type: ignore[arg-type]
        name = self._unique(f"{kind}({self._names([*sites, *clique.modes])})")
        return Edge(name, like, self.dims, view=view)

    def _conditional(self, clique: GaussianClique) -> Edge:
        lead, n, m = (1, *clique.shape), clique.count, len(clique.cells) - clique.count
        specs: Any = [Spec((*lead, *shape)) for shape in ((n,), (m, n), (m, n), (n, n))]
        like = Conditional._make([*specs, Spec((*lead, n), bool), Spec((*lead, n + m, n))])
        return Edge(f"conditional({self._names(clique.own)})", like, self.dims)

    def _moments(self, clique: GaussianClique) -> Edge:
        lead, n = (1, *clique.shape), len(clique.cells)
        like = Spec(lead), Moments(Spec((*lead, n)), Spec((*lead, n, n)), Spec((*lead, n, n)))
        view = belief_family(self._naming, clique.modes, clique.cells)
        name = self._unique(f"belief({self._names(clique.own + clique.shared)})")
        return Edge(name, like, self.dims, view=view)

    def _eliminate(self, clique: GaussianClique) -> Send:
        return Send(
            f"integrate over {self._names(clique.own)}",
            functools.partial(rows.eliminate, clique.count, clique.links),
            [self.own[clique], *(self.messages[child] for child in clique.children)],
            (self.messages[clique], self.conditionals[clique]),
            pass_name="inward",
        )

    def _contract(self, each: Contraction, pass_name: str) -> Send:
        tree, (output, *inputs) = self.plan.tree, (self.tables[table] for table in each)
        out, a, b = (tree.scopes[table] for table in each)
        label = " * ".join(edge.name for edge in inputs)
        if gone := [v for v in dict.fromkeys(a + b) if v not in out]:
            label = f"{'maximise' if self.by_max else 'sum'} {label} over {self._names(gone)}"
        leaves = (self.plan.leaves.instance(table) for table in each[1:] if table < tree.one)
        output.view.instances += (factors := [*filter(None, leaves)])
        source = next((group.origin(instance) for group, instance in factors), None)
        rule = self.plan.tables.rule(each, self.by_max)
        return Send(label, rule, inputs, output, source=source, pass_name=pass_name)

    def _spread(
        self, clique: GaussianClique, above: tuple[GaussianClique, rows.Embedding] | None
    ) -> Send:
        inputs = [self.conditionals[clique]]
        if above:
            inputs.append(self.moments[above[0]])
        elif clique.modes:
            answer = self.plan.answer_of[self.plan.root_leaves[clique]]
            inputs.append(self.tables[self.plan.tree.answers[answer]])
        rule = functools.partial(_spread, above[1] if above else None)
        return Send("spread back", rule, inputs, self.moments[clique], pass_name="outward")


def _weights(message: Rows) -> np.ndarray:
    return message.log_scale[0, ..., 0]


def _spread(link: rows.Embedding | None, given: Conditional, above: Any = 0.0) -> Tree:
    if link is None:
        weights = np.exp(above - np.max(above))
        probs, rest = weights / weights.sum(), None
    else:
        probs, rest = rows.narrowed(link, *above)
    found = rows.spread(given, rest)
    return probs, found if found.free is not None else found._replace(free=0.0)
