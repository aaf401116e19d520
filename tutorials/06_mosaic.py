# %% [markdown]
# # MOSAIC from nodes
#
# A mass on a spring must follow a target, and every two seconds it is swapped for another. The
# controller is told nothing, and one reading of velocity in a hundred is wild.
# It keeps a few *modules*, each a regression that predicts how the
# velocity changes, and trusts whichever predicts best. `models.Mosaic` does this in one line; here
# we build it.

# %%
import numpy as np
import xarray as xr

import factorgraph as fg
from factorgraph import models, schedules
from factorgraph.models.mosaic import plot_trials, track
from factorgraph.models.plants.switching import SwitchingPlant
from factorgraph.nodes import (
    Aim,
    Categorical,
    Gamma,
    MatrixNormalWishart,
    Normal,
    NormalPrecision,
    Regression,
    Sticky,
)

plant = SwitchingPlant(outliers=0.01, seed=1)
target, dt, u_max = plant.target, plant.dt, plant.u_max

# %% [markdown]
# ## Scaled terms
#
# One prior can serve any plant only if every regressor is of order one, so we measure each in the
# target's own units. `wanted` is the change of velocity that follows the target and damps any error
# at 20 rad/s.

# %%
g = fg.Graph()
state = g.real("state", ["position", "velocity"], over="time")
position, velocity = g.real("position", 1, over="time"), g.real("velocity", 1, over="time")
goal, ahead = g.input("goal", 2, over="time"), g.input("ahead", 2, over="time")
u, dither = g.input("u", 1, over="time"), g.input("dither", 1, over="time")

centre = np.array([target[:, 0].mean(), 0.0])
size = np.sqrt(((target - centre) ** 2).mean(0))
step = np.sqrt((np.diff(target[:, 1]) ** 2).mean())
push = u_max / 10

change = (velocity - velocity.prev) / step
before = [(position.prev - centre[0]) / size[0], velocity.prev / size[1], 1.0]
now = [(position - centre[0]) / size[0], velocity / size[1], 1.0]
feedback = dt * 20.0**2 * (goal[0] - position) + dt * 2 * 20.0 * (goal[1] - velocity)
wanted = (ahead[1] - goal[1] + feedback) / step

# %% [markdown]
# ## The sensors
#
# The position and the velocity are hidden, and `state` is their reading. Each sensor's noise is a
# random parameter, with a member for each kind of reading that `wild` selects. The position follows
# from the velocity, though it may jump when a whole reading looks wild.

# %%
wild = g.discrete("wild", ["none", "velocity", "all"], over="time")
g.add(Categorical(wild, [0.99, 0.005, 0.005]))
guesses = [[0.2 * dt * step, 0.2 * dt * step, size[0]], [0.2 * step, size[1], size[1]]]
for i, x in enumerate([position, velocity]):
    noise = g.random(f"{x.name}_noise", over="readings")
    g.add(
        Normal(x.first, target[0, i], (100 * size[i]) ** 2),
        Gamma(noise, 0.25, 0.25 * xr.DataArray(guesses[i], dims="readings") ** 2),
        NormalPrecision(state[x.name], x, fg.select(noise, wild)),
    )
slip = np.array([0.01 * dt * step, 0.01 * dt * step, 0.1 * size[0]])
moved = position.prev + dt / 2 * (velocity.prev + velocity)
g.add(Normal(position, moved, fg.select(slip**2, wild)))

# %% [markdown]
# ## The story
#
# The module in charge mostly stays, and its regression explains the last step. The weights and the
# noise of each regression are a random parameter with a vague prior, and a disturbance of unknown
# size is common to all. `Aim` is the control law: it picks
# the input under which the predicted change is the wanted one.

# %%
module = g.discrete("module", 6, over="time")
predictor = g.random("predictor", over="modules")
in_charge = fg.select(predictor, module)
disturbance, process = g.real("disturbance", 1, over="time"), g.random("process_noise")
precision = 4e-5 * np.array([10, 10, 10, 1])
g.add(
    MatrixNormalWishart(predictor, mean=0.0, precision=precision, dof=2, scatter=2 * 0.02**2),
    Gamma(process, 0.25, 0.25 * 0.2**2),
    Categorical(module.first, np.full(6, 1 / 6)),
    Sticky(module, hazard=dt / 2),
    NormalPrecision(disturbance, 0.0, process),
    Regression(change, in_charge, on=[*before, u.prev / push], offset=disturbance),
    Aim(u, in_charge, now, wanted, 0.5 * dither, push, u_max),
)

# %% [markdown]
# ## The schedule
#
# One reading seldom tells a new regime from bad luck, so we keep eight hypotheses about the path of
# `module`. Each filters the state, and has its own beliefs about the predictors and the noise. A
# module forgets only while it is in use. Those that turn out alike merge, and spurious ones retire.

# %%
schedule = schedules.Hypotheses(
    forgetting=np.exp(-dt / 10), weighted=True, keep=8, merge=20, retire=10
)
live, rng = fg.stream(g, schedule=schedule, compiled=True), np.random.default_rng(0)
readings, forces, shares = [], [], []
for t in range(1200):
    readings.append(plant.measure())
    beliefs = live.update(
        {"state": readings[-1], "goal": target[t], "ahead": target[t + 1], "dither": rng.normal()}
    )
    forces.append(beliefs.value("u"))
    shares.append(np.asarray(beliefs["module"]))
    plant.step(forces[-1])

winners = np.argmax(shares, 1)
print("in charge, as each regime returns:", winners[700::200])
assert winners[700::200].tolist() == [0, 1, 2]

# %% [markdown]
# Three modules were opened, and each was recalled when its regime came back. What they learned is
# physics: the weight of the input gives the mass, which is 1, 5 and 8 kg.

# %%
masses = dt * push / step / np.asarray(beliefs["predictor"])[:3, 0, -1]
print("masses:", masses.round(2))
assert np.allclose(masses, [1, 5, 8], rtol=0.05)

# %% [markdown]
# ## It is only a graph
#
# So a recorded run can be replayed, or stepped through. Here is the first message after the switch
# at 2 s that weighs the modules: no hypothesis can explain the reading with module 0.

# %%
run = fg.start(g, {"state": readings[:203], "u": forces[:203]}, schedule)
sent = run.until(lambda each: each.edge == "readings", time=201)
scores = sent.message.log_weight.sel(hypothesis=0, wild="none")
print(scores.values.round(1))
assert scores[1] > scores[0] + 5

# %% [markdown]
# ## The ready-made model
#
# `models.Mosaic` is this graph and this schedule. It also has the system of the original paper, in
# which each predictor is paired with an inverse model and mixing weights blend the modules.

# %%
trials = {}
for system in ("beam", "bayes"):
    plant = SwitchingPlant(outliers=0.01, seed=1)
    trials[system] = track(models.Mosaic(target, dt, u_max, seed=0, system=system), plant)
assert np.allclose(trials["beam"].responsibility, shares, atol=1e-4)
assert trials["beam"].rmse < trials["bayes"].rmse
plot_trials(trials)
