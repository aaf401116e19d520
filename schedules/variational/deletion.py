"""Leaving a local optimum by deleting a component.

Sweeps alone can leave two components on one cluster, since each step from there is uphill. So each
state in use is barred for one sweep, lightest first, and stays out if the free energy soon falls.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.engine import tree
from factorgraph.factor import random_port
from factorgraph.schedules.variational import starts
from factorgraph.schedules.variational.posterior import VariationalPosterior

#: The sweeps that a deletion has to pay off in, and the nats that it must gain.
TRIAL_SWEEPS, GAIN = 25, 1e-3
#: A state is in use while its responsibilities add up to more than this.
IN_USE = 0.5
#: Runs some sweeps from given beliefs, with log weights on selectors' states in the first.
Resume = Callable[[Mapping[str, Any], int, Mapping[str, np.ndarray]], VariationalPosterior]


def deletable(problem: Problem, name: str, priors: Mapping[str, Any]) -> bool:
    """Tell whether a selector's states are all alike, unlabelled, and have learned weights."""
    variable = problem.template.variables[name]
    learned = any(f.defines is variable and random_port(f) for f in problem.template.factors)
    return learned and name not in problem.values and starts.alike(problem, variable, priors)


def thinned(post: VariationalPosterior, names: list[str], resume: Resume) -> dict[str, Any]:
    """Return the parameters' beliefs after every deletion that pays, where it has settled."""
    problem, beliefs, energy = post.problem, post.parameters, post.final
    for name in names:
        probs = np.asarray(post[name])
        over = tuple(range(len(problem.batch), probs.ndim - 1))
        usage = probs.sum(over)
        used = usage > IN_USE
        order = np.argsort(np.where(used, usage, np.inf), -1)
        for rank in range(used.sum(-1).max() - 1):
            barred = (np.arange(usage.shape[-1]) == order[..., rank, None]) & used
            logs = np.expand_dims(barred * np.log(starts.FLOOR), over)
            trial = resume(beliefs, TRIAL_SWEEPS, {name: logs})
            better = (trial.final < energy - GAIN) & post.settled & (rank < used.sum(-1) - 1)
            beliefs, energy = tree.where(better, (trial.parameters, trial.final), (beliefs, energy))
    return beliefs
