# %% [markdown]
# # Modes
#
# The Nile's level did not wander so much as drop, once. Let a discrete variable choose the noise:
# most years the level stays exactly where it was, and rarely it jumps.

# %%
from statsmodels.datasets import nile

import factorgraph as fg
from factorgraph import schedules
from factorgraph.nodes import Categorical, Normal

table = nile.load_pandas().data
data = {"flow": table.set_index(table.year.astype(int)).volume}

g = fg.Graph()
event = g.discrete("event", ["none", "jump"], over="time")
level, flow = g.real("level", 1, over="time"), g.real("flow", 1, over="time")
g.add(
    Categorical(event, [0.99, 0.01]),
    Normal(level, level.prev, cov=fg.select([0.0, 250.0**2], event)),
    Normal(flow, level, cov=128.0**2),
)

# %% [markdown]
# The exact belief is a mixture that doubles every year, so a schedule must collapse it. The default
# keeps one Gaussian for each current mode, and says that it is approximate.

# %%
post = fg.infer(g, data)
assert not post.exact
print("nats lost to merging:", post.collapse.merged.sum().item())

# %% [markdown]
# Here the evidence for a jump builds up over several years, by when the default has merged "it
# jumped" with "it did not". Keeping the sixteen heaviest histories apart lets it wait.

# %%
patient = fg.infer(g, data, schedules.ForwardBackward(schedules.Prune(16)))
jump = patient["event"].probs.sel(event="jump")
print("the likeliest jump is in", jump.idxmax().item(), "with probability", jump.max().item())
assert jump.idxmax() == 1899
patient["level"].plot()

# %% [markdown]
# On a short stretch every history can be kept, which shows how close an approximation is.

# %%
short = {"flow": data["flow"].loc[1893:1904]}
truth = fg.infer(g, short, schedules.Exact())["event"].probs


def worst_error(collapse):  # twelve steps are not worth compiling
    found = fg.infer(g, short, schedules.ForwardBackward(collapse), compiled=False)
    return abs(found["event"].probs - truth).max().item()


default, pruned = worst_error("gpb2"), worst_error(schedules.Prune(16))
print(f"worst error in a probability: {default:.3f} by default, {pruned:.3f} with 16 histories")
assert pruned < default

# %% [markdown]
# The single most probable history has one jump.

# %%
best = fg.most_probable(g, data, schedules.ForwardBackward(schedules.Prune(16)))["event"]
assert list(best.time[best == "jump"]) == [1899]
