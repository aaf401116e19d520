"""Running a chain again for other values of its parameters, on the same arrays."""

import functools
from collections.abc import Callable

from factorgraph.data.problem import Problem
from factorgraph.engine.workspace import Workspace
from factorgraph.layout.sliced.port_inputs import PortInputs
from factorgraph.schedules.base import Binding

#: A workspace of up to this size is kept from one run to the next.
KEPT_BYTES = 2**19


class Rerunner:
    """Runs a binding, and once it is compiled, keeps the workspace and replaces its parameters."""

    def __init__(self, binding: Binding, inputs: PortInputs) -> None:
        self._binding, self._inputs = binding, inputs
        self._run: Callable[[], None] | None = None

    def __call__(self, problem: Problem, compiled: bool | None) -> Workspace:
        """Return the finished workspace, which the next call may overwrite."""
        if self._run is None:
            workspace = self._binding.run(problem, compiled)
            if compiled is not False and self._binding.runner.compiled:
                self._keep(problem, workspace)
            return workspace
        for edge, array in self._inputs.load(problem, self._constant).items():
            self._workspace.arrays[edge][0][...] = array
        for array, fill in self._fills:
            array.fill(fill)
        self._run()
        return self._workspace

    def _keep(self, problem: Problem, workspace: Workspace) -> None:
        binding, arrays = self._binding, workspace.arrays
        kernel, factors = binding.runner.kernel(), self._inputs.grounding.template.factors
        if kernel.sites or sum(x.nbytes for each in arrays.values() for x in each) > KEPT_BYTES:
            return
        learned = (x for factor in factors for x in factor.coefficients if x.parameters)
        edges = {edge for x in learned if (edge := self._inputs.kept(x)) in arrays}
        arrays.update({edge: [arrays[edge][0].copy()] for edge in edges})
        self._constant = self._inputs.load(problem).keys() - edges
        self._fills = [(x, e.fill) for e in arrays if e.fill is not None for x in arrays[e]]
        self._run = functools.partial(kernel.run, [kernel.prepare(workspace)])
        self._workspace = workspace
