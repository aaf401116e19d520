"""Every rule and flag that a node may have, and the record of which rules one factor has.

A rule is a method that takes ports by name, as arrays with leading axes for the discrete states
under consideration: states as integers (...), affine expressions as (..., size), coefficients as
(..., *shape). Leading axes broadcast. An expression with unknown variables in it arrives as a
`Gaussian`. Below, `ports` are all of a factor's ports and `parents` are all but its child.

A node defines whichever rules make sense for it, and inherits from none of the protocols. A
schedule reads ``factor.has.forward`` and then calls ``factor.rules.forward(**parents)``.
"""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Protocol

import numpy as np

from factorgraph.engine.tree import Array, Tree

if TYPE_CHECKING:
    from factorgraph.messages.conjugate import Conjugate
    from factorgraph.messages.gaussian import Gaussian
    from factorgraph.messages.nonlinear.sigma_points import Linearisation
    from factorgraph.messages.quadratic import Quadratic
    from factorgraph.messages.sources import Ahead, Reweighted
    from factorgraph.messages.votes import Misfits

#: The rules that schedules call on arrays, and so may trace.
TRACED = (
    *("log_density", "forward", "forward_given", "tangent", "score", "tilted", "outgoing", "draw"),
    *("value", "expansion", "statistics"),
)
#: The rules that `Factor.rule` chooses among, and whose absence is reported with a cure.
Required = Literal["log_density", "forward", "forward_given", "tilted", "draw", "tangent", "score"]


class InferenceRules(Protocol):
    """The rules behind beliefs, most probable values and samples."""

    def log_density(self, **ports: Array) -> Array:
        """Return the log of the factor, (...), where every real port is known."""

    def forward(self, **parents: "Gaussian | Array") -> "Gaussian":
        """Return the child as a Gaussian of the parents' sources and its own noise."""

    def forward_given(self, **ports: "Gaussian | Array") -> "Gaussian":
        """Take the place of `forward` where the child has a reading, with NaN in its gaps."""

    def linearised(self, **ports: "Gaussian | Array") -> "Linearisation":
        """Return the costly part of `forward_given`: a line in the unknown ports, end to end.

        The child's port is None where it has no reading. A smoother keeps the line, and gives it
        to `forward` or `forward_given` as the keyword ``line`` in both passes.
        """

    def tilted(self, **ports: "Gaussian | Array") -> tuple[Array, Array, Array]:
        """Return the log mass, mean and covariance of the real ports' belief times the factor."""

    def reweighted(
        self, members: int = 0, ahead: "Ahead | None" = None, **ports: "Gaussian | Array"
    ) -> "tuple[Gaussian, Reweighted]":
        """Take the place of `tilted`, for many outputs or flat beliefs.

        Return the `argument`, and the belief about its sources times the factor. If `members` is
        not zero, the ports have a first axis of that many instances. A smoother passes `ahead`.
        """

    def argument(self, members: int = 0, **ports: "Gaussian | Array") -> "Gaussian":
        """Return the vector that a factor with `reweighted` depends on, of its child's size."""

    def corrected(
        self, ahead: "Ahead | None" = None, **ports: "Gaussian | Array"
    ) -> "tuple[Gaussian, Reweighted]":
        """As `reweighted`, where the belief holds the Gaussian from `forward` for the factor."""

    def second_order(
        self, **ports: "Gaussian | Array"
    ) -> "tuple[Gaussian, Array, Array, Array, Array]":
        """Return the `argument`, and four arrays for the log density's terms at its mean.

        They are each term's value, its slope, the curvature of a parabola that a search may trust
        far from the peak, and its own curvature. All are zero for a term without a reading.
        """

    def stand_in(self, cavity: "Ahead", **ports: "Gaussian | Array") -> tuple[Array, Array, Array]:
        """Return the log mass, mean and variance of a Gaussian for each term of the `argument`.

        It has the term's moments under the `cavity`. Without a reading its variance is infinite.
        """

    def misfit(self, members: int = 0, **ports: "Gaussian | Array") -> "Misfits":
        """Return how far the readings lie from the belief, for a factor that is `heavy_tailed`."""

    def outgoing(
        self, incoming: Array, combine: Callable[[Array, Array], Array], **coefficients: Array
    ) -> Array:
        """Return the log messages to all the discrete ports, (ports, states, lanes).

        `Loopy` uses this in place of a table. `incoming` has the messages from those ports, and
        ``combine(a, b)`` adds weights given as logs, or takes the larger.
        """

    def draw(self, noise: Array, **parents: Array) -> Array:
        """Return a value of the child, from standard normal noise: (..., size), or (...)."""


class PlanningRules(Protocol):
    """The derivatives of the dynamics, and the rules of a cost."""

    def tangent(self, **parents: "Gaussian | Array") -> "Gaussian":
        """Return `forward` to first order about the parents' means."""

    def score(self, **ports: Array) -> Array:
        """Return the gradient of `log_density` by the real ports, end to end: (..., n)."""

    def value(self, **ports: Array) -> Array:
        """Return a cost, (...)."""

    def expansion(self, **ports: Array) -> "Quadratic":
        """Return a convex quadratic model of a cost, in its affine ports end to end."""


class LearningRules(Protocol):
    """The two halves of a step of EM. `factorgraph.learning` has the terms and the details."""

    def statistics(self, regressors: "Gaussian", **ports: "Gaussian | Array") -> Tree:
        """Return what one occurrence of the factor adds to its expected statistics."""

    def expected_log_density(self, **ports: "Gaussian | Array") -> Array:
        """Return the mean of `log_density` under the beliefs, (...), in place of cubature."""

    def surrogates(self, total: Tree, cells: Any) -> list[Any]:
        """Return the expected log density as `Surrogate` terms, given the sums in some `Cells`."""


class BayesianRules(Protocol):
    """The rules of a random parameter's prior, of its readers, and of nodes that act on it."""

    def prior(self, shape: tuple[int, ...], **coefficients: np.ndarray) -> "Conjugate":
        """Return the belief before any data, for readers whose `parameter_shape` is `shape`."""

    def outcome(self, **ports: "Gaussian | Array") -> Any:
        """Return what a `Conjugate` belief scores and counts, from all but the random port."""

    def design(self, **parents: "Gaussian | Array") -> "tuple[Gaussian | Array, Gaussian | Array]":
        """Return a regression's regressors, end to end, and the known part of its mean."""

    def decide(self, shares: Array, **parents: "Conjugate | Array") -> Array:
        """Return a value for the child, an input. `shares` are the states' probabilities.

        A port that holds a random parameter arrives as the belief about it.
        """


class Rules(InferenceRules, PlanningRules, LearningRules, BayesianRules, Protocol):
    """The signatures of all the rules. `Capabilities` says which of them a factor has."""


class Capabilities(NamedTuple):
    """Which rules a factor has. Those in `derived` were worked out from others by the toolkit."""

    log_density: bool = False
    forward: bool = False
    forward_given: bool = False
    linearised: bool = False
    tilted: bool = False
    reweighted: bool = False
    argument: bool = False
    corrected: bool = False
    second_order: bool = False
    stand_in: bool = False
    misfit: bool = False
    outgoing: bool = False
    draw: bool = False
    tangent: bool = False
    score: bool = False
    value: bool = False
    expansion: bool = False
    statistics: bool = False
    surrogates: bool = False
    expected_log_density: bool = False
    prior: bool = False
    outcome: bool = False
    design: bool = False
    decide: bool = False
    derived: tuple[str, ...] = ()

    @classmethod
    def of(cls, node: object) -> "Capabilities":
        """Return the record of the rules that a node defines."""
        return cls._make([*(callable(getattr(node, name, None)) for name in NAMES), ()])

    def shared_with(self, other: "Capabilities") -> "Capabilities":
        """Return the record of the rules that both have."""
        return Capabilities._make([*(x in self.names and x in other.names for x in NAMES), ()])

    @property
    def names(self) -> list[str]:
        """The rules that the factor has."""
        return [name for name, present in zip(NAMES, self, strict=False) if present]


#: The name of every rule.
NAMES = Capabilities._fields[:-1]


class Flags:
    """What a node declares about itself, on its class or in `check`. Every `Factor` has these."""

    #: The port that the factor is a normalised distribution of, if any.
    child: str | None = None
    #: Whether `forward` is exact, with a covariance that does not depend on any mean.
    linear: bool = False
    #: Whether the noise of `forward` ignores the real parents, so particles share a covariance.
    additive: bool = False
    #: Whether it stands for dynamics in continuous time, so that data are merged by their times.
    #: A step that inputs set is its port ``dt``.
    continuous: bool = False
    #: The affine port that the child equals, up to noise. Terms may move from one to the other.
    mean_port: str | None = None
    #: The port that holds the covariance of the Gaussian noise that `forward` adds, if any.
    cov_port: str | None = None
    #: Whether the components of that noise are independent, so that many cost linear time.
    diagonal_noise: bool = False
    #: The port that holds the probability of each state of a discrete child, if any.
    probs_port: str | None = None
    #: Whether it is a constraint of plans: `tangent` gives `size` entries, which must lie between
    #: its ports ``lower`` and ``upper``, with any `probability`.
    bounding: bool = False
    probability: float | None = None
    #: Where the child has angles: an array of the period of each component, or zero.
    periods: Any = None
    #: For a hard constraint: the affine port that must be positive.
    positive: str | None = None
    #: Whether the child's data must be whole numbers, and none negative.
    counts: bool = False
    #: Whether a reading far from the belief is taken for an outlier. Its `argument` is a residual.
    heavy_tailed: bool = False
    #: For counts: the port that they cannot exceed.
    most: str | None = None
    #: Whether its rules take NaN in a known port, and then act as if the factor were not there.
    skips_gaps: bool = False
    #: Whether its rules can take the ports of many instances at once, along a leading axis.
    stacks: bool = True
    #: Whether `Graph.do` put it in, so that ``free=`` leaves it as it is.
    forced: bool = False
    #: Whether inference passes over the factor, as it does over costs and decisions.
    planning_only: bool = False
    #: For a cost: whether `expansion` is the cost itself.
    quadratic: bool = False
    #: Whether `Hypotheses` is to tell `log_density` how many states are open, as ``opened=``.
    opens_states: bool = False
    #: For a reader of a random parameter: the shape that it needs the parameter to have.
    parameter_shape: tuple[int, ...] = ()
    #: For a regression or a decision: the ports that hold the regressors.
    regressors: tuple[str, ...] = ()
    #: For ports that take arrays: the port whose states or components each axis runs along, or the
    #: number of an axis of the random parameter. Labels are matched to those.
    port_axes: ClassVar[Mapping[str, tuple[str | int, ...]]] = {}
    #: Whether it is of a user's class, or calls a user's `function`.
    runs_users_code: ClassVar[bool] = False

    @property
    def effort(self) -> int:
        """Roughly how many ordinary messages one of this factor's costs in NumPy."""
        return 1

    @property
    def resolution(self) -> float:
        """How many standard deviations the moments from `tilted` may jump as its points move."""
        return 0.0
