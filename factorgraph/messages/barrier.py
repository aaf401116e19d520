"""The arithmetic of a primal-dual interior point, bound by bound. Everything is elementwise.

A bound ``excess <= 0`` is written ``excess + slack - give = 0``, where slack and give are positive
and each unit of give costs a large penalty. So every problem has a solution, and where the bounds
can all hold, nothing gives. Newton's method follows the path on which

    slack * price = give * spare = barrier,    price + spare = penalty

as the barrier falls to zero. Eliminating all four leaves a quadratic cost in the excess.
"""

from typing import NamedTuple

import numpy as np

from factorgraph.engine.tree import Array

#: A bound of this size or more is none.
NO_BOUND = 1e20


class Change(NamedTuple):
    """Newton's step in a bound's slack, give and price."""

    slack: Array
    give: Array
    price: Array


class Interior(NamedTuple):
    """A bound's slack and give, and their Lagrange multipliers. All four are positive."""

    slack: Array
    give: Array
    price: Array
    spare: Array

    @classmethod
    def near(
        cls, excess: Array, price: Array, barrier: Array, penalty: Array, stiffness: Array
    ) -> "Interior":
        """Return the centred point nearest to an excess and a guess at the price.

        `stiffness` is the price that weighs as much as a unit of slack.
        """
        price = np.minimum(price, 0.5 * penalty)
        slack, scaled = _with_product(-excess - price / stiffness, barrier / stiffness)
        price = np.minimum(scaled * stiffness, 0.5 * penalty)
        return cls(slack, barrier / (penalty - price), price, penalty - price)

    @classmethod
    def best(cls, excess: Array, barrier: Array, penalty: Array) -> "Interior":
        """Return the point of least `cost` that meets an excess exactly."""
        least = barrier / penalty
        slack, give = (least + each for each in _with_product(-excess, least * least))
        return cls(slack, give, barrier / slack, barrier / give)

    def cost(self, barrier: Array) -> Array:
        """Return the penalty and the logarithmic barrier."""
        return (self.price + self.spare) * self.give - barrier * np.log(self.slack * self.give)

    def residual(self, excess: Array) -> Array:
        """Return how far an excess is from what the slack and the give allow."""
        return excess + self.slack - self.give

    def model(self, excess: Array, barrier: Array, softness: Array) -> tuple[Array, Array]:
        """Return the rise in price if the excess stays, and the further rise for a unit more.

        `softness` caps the curvature, to spare Riccati's digits. It does not move the solution.
        """
        over_price, over_spare = 1 / self.price, 1 / self.spare
        bend = 1 / (self.slack * over_price + self.give * over_spare + softness)
        return bend * (excess + barrier * (over_price - over_spare)), bend

    def change(self, rise: Array, barrier: Array) -> Change:
        """Return the step that goes with a rise in price."""
        slack = (barrier - self.slack * (self.price + rise)) / self.price
        return Change(slack, (barrier - self.give * (self.spare - rise)) / self.spare, rise)

    def moved(self, by: Change, primal: Array, dual: Array) -> "Interior":
        """Return the point after some shares of a step."""
        slack, give = self.slack + primal * by.slack, self.give + primal * by.give
        return Interior(slack, give, self.price + dual * by.price, self.spare - dual * by.price)

    def fitted(self, excess: Array) -> "Interior":
        """Return the point with the slack that an excess leaves, unless that is far less."""
        room = self.give - excess
        return self._replace(slack=np.where(room > 0.5 * self.slack, room, self.slack))

    def blocking(self, by: Change) -> tuple[Array, Array]:
        """Return the reciprocals of the primal and dual shares of a step that reach zero."""
        primal = -np.minimum(by.slack / self.slack, by.give / self.give)
        return primal, np.maximum(-by.price / self.price, by.price / self.spare)

    def products(self, by: Change) -> list[Array]:
        """Return the complementarity after shares a, b of a step: its terms in 1, a, b and a b."""
        return [
            self.slack * self.price + self.give * self.spare,
            by.slack * self.price + by.give * self.spare,
            (self.slack - self.give) * by.price,
            (by.slack - by.give) * by.price,
        ]


def _with_product(difference: Array, product: Array) -> tuple[Array, Array]:
    """Return the two positive numbers with this difference and this product."""
    half = 0.5 * abs(difference)
    large = half + np.sqrt(half * half + product)
    small = product / large
    return np.where(difference > 0, large, small), np.where(difference > 0, small, large)
