# %% [markdown]
# # Control
#
# A plan is a backward pass of costs over the same graph that inference uses. Start with a cart that
# should stop at position 1, on a floor where its wheels sometimes slip.

# %%
import matplotlib.pyplot as plt
import numpy as np

import factorgraph as fg
from factorgraph import schedules
from factorgraph.models.plants.pendulum import Pendulum
from factorgraph.nodes import Categorical, Cost, Nonlinear, Normal

g = fg.Graph()
floor = g.discrete("floor", ["grip", "slip"], over="time")
x, u = g.real("x", ["pos", "vel"], over="time"), g.input("u", 1, over="time")
A, B = [[1.0, 0.1], [0.0, 1.0]], [[[0.0], [0.1]], [[0.0], [0.01]]]
g.add(
    Categorical(floor, fg.select([[0.95, 0.05], [0.1, 0.9]], floor.prev)),
    Normal(x, A @ x.prev + fg.select(B, floor) @ u.prev, cov=[0.0, 0.05]),
    Cost(x["pos"] - 1.0, weight=10.0),
    Cost(u, weight=0.1),
)

# %% [markdown]
# The graph is linear given its modes, so the plan is a gain for each step and each mode.
# While the wheels slip, pushing is mostly wasted, and the plan pushes less.

# %%
policy = fg.plan(g, u, horizon=40)
gain = policy.gain.sel(x="pos", u=0)
assert abs(gain.sel(time=0, floor="slip")) < abs(gain.sel(time=0, floor="grip"))
gain.plot.line(x="time")

# %% [markdown]
# It is a schedule like any other, so it prints, and it can be run a message at a time.

# %%
run = fg.start_plan(g, u, horizon=40)
print(run.binding)
print(run.step().message)

# %% [markdown]
# Path-integral control treats low cost as evidence and reads the input off the posterior. That
# posterior expects the noise to do part of the work, so it pushes less than it should.

# %%
start = {"floor": "grip", "x": [0.0, 0.0]}
best = fg.plan(g, u, 12, start).action
hopeful = fg.plan(g, u, 12, start, schedules.PathIntegral(), compiled=False).action
print("risk-neutral:", best, "path integral:", hopeful)
assert 0 < hopeful < best

# %% [markdown]
# Now a pendulum whose motor cannot lift it. The dynamics and the sensor are plain NumPy functions,
# and the cost is on the readings.

# %%
p = fg.Graph()
x, u = p.real("x", ["angle", "rate"], over="time"), p.input("u", 1, over="time")
y = p.real("y", ["cos", "sin", "rate"], over="time")
p.add(
    Normal(x.first, 0.0, cov=0.1),
    Nonlinear(x, Pendulum.dynamics, x.prev, u.prev, cov=1e-4),
    Nonlinear(y, Pendulum.output, x, cov=0.02**2),
    Cost(y - Pendulum.UPRIGHT, weight=[300.0, 300.0, 3.0]),
    Cost(u),
)

# %% [markdown]
# A controller filters each reading and plans again. Looking 20 steps ahead, it finds that swinging
# pays. Looking 3 steps ahead, it stays at the bottom.

# %%
plt.figure()
for ahead in (20, 3):
    pilot = fg.Controller(p, u, horizon=ahead + 1, limits=3.0)
    height = -np.cos(Pendulum(seed=0).trial(pilot)[:, 0])
    assert (height[-20:] > 0.95).all() == (ahead == 20)
    plt.plot(height, label=f"{ahead} steps ahead")
plt.gca().set(xlabel="step", ylabel="height")
plt.legend()
