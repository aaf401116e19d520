# %% [markdown]
# # A node of your own
#
# A detector counts particles from a source whose strength drifts. We write our own version of the
# built-in `Poisson` node: first as a log density, and then with a faster rule, which we check.

# %%
import numpy as np
from scipy.special import gammaln

import factorgraph as fg
from factorgraph import nodes, schedules
from factorgraph.nodes import Node, Normal


class Poisson(Node):
    """A count, given the log of its rate and the time for which it was counted."""

    def log_density(self, count, log_rate, exposure):
        mean = exposure * np.exp(log_rate)
        return count * np.log(mean) - mean - gammaln(count + 1)


# %% [markdown]
# That is the whole node. Its ports are the rule's arguments, and the rule is for one count: no
# axes for time, plates or modes. Here it serves two detectors at every step.


# %%
def source(node):
    g = fg.Graph()
    x = g.real("log_rate", 1, over="time")
    count = g.real("count", 1, over=("time", "detector"))
    return g.add(
        Normal(x.first, 1.0, cov=1.0),
        Normal(x, x.prev, cov=0.02),
        node(count, x, exposure=2.0),
    )


rng = np.random.default_rng(0)
log_rate = 1.0 + np.cumsum(rng.normal(0, 0.02**0.5, 60))
counts = rng.poisson(2.0 * np.exp(log_rate)[:, None], (60, 2)).astype(float)
counts[25:35] = np.nan  # a power cut
data = {"count": counts}

g = source(Poisson)
g.draw(3, observed=data)
post = fg.infer(g, data, compiled=False)  # sixty steps are not worth compiling
post["log_rate"].plot(truth=log_rate)
misses = abs(post["log_rate"].mean[:, 0] - log_rate) / post["log_rate"].std[:, 0]
print(f"log evidence {post.log_evidence:.1f}; exact: {post.exact}")
assert (misses < 2).mean() > 0.85

# %% [markdown]
# The belief stays Gaussian: each count tilts it, and quadrature finds the new moments. That is an
# approximation, and `post.exact` says so. The node's messages are steps like any other.

# %%
run = fg.start(g, data, schedules.Filter())
print(run.until(edge="Poisson(count, log_rate)[0]", time=2))

# %% [markdown]
# ## A rule in closed form
#
# Quadrature calls the density a hundred times or more. If you know the tilted moments, or a good
# approximation, give them. This is Laplace's method, by a few steps of Newton's, with a slip in it.


# %%
class QuickPoisson(Poisson):
    def tilted(self, count, log_rate, exposure):
        m, v = log_rate.mean, log_rate.cov[0]
        x = m
        for _ in range(8):
            rate = exposure * np.exp(x)
            x = x + (count - rate - (x - m) / v) / (rate + 1 / v)
        var = self.variance(exposure * np.exp(x), v)
        log_prior = -0.5 * (x - m) ** 2 / v + 0.5 * np.log(var / v)
        return self.log_density(count, x, exposure) + log_prior, x, var

    def variance(self, rate, v):
        return 1 / rate


def checked(node):
    g = fg.Graph()
    example = node(g.real("count"), g.real("log_rate"), exposure=2.0)
    return nodes.check(example, {"count": 6}, {"log_rate": (1.0, 0.05)}, tolerance=0.1, cases=1)


report = checked(QuickPoisson)
print(report)
assert not report

# %% [markdown]
# The checker holds `tilted` against quadrature of the log density. The variance forgot the prior.


# %%
class MendedPoisson(QuickPoisson):
    def variance(self, rate, v):
        return 1 / (rate + 1 / v)


report = checked(MendedPoisson)
print(report)
assert report

quick = fg.infer(source(MendedPoisson), data, compiled=False)
gap = abs(quick["log_rate"].mean - post["log_rate"].mean) / post["log_rate"].std
print(f"The two rules differ by at most {float(gap.max()):.2f} standard deviations.")
assert gap.max() < 0.5

# %% [markdown]
# ## When a rule is missing
#
# A node with no rule that a schedule could use is refused at once, with a stub to fill in.


# %%
class Misspelt(Node):
    def log_dens(self, count, log_rate):
        return count * log_rate - np.exp(log_rate)


try:
    Misspelt(count=g["count"], log_rate=g["log_rate"])
except fg.MissingRuleError as error:
    complaint = str(error)
print(complaint)
assert "meant to be log_density" in complaint
