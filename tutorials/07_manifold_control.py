# %% [markdown]
# # Control on a learned manifold
#
# Ueno, Kawahara and Washio learn local linear models of a plant on a state of few dimensions, and
# control it by passing messages backward from the costs. Here the plant is their chaotic map. We
# learn it from three noisy outputs, and then build the controller from nodes.

# %%
import numpy as np

import factorgraph as fg
from factorgraph import models, schedules
from factorgraph.models.manifold import pictures
from factorgraph.models.plants import ChaoticMap
from factorgraph.nodes import Categorical, Cost, CostLikelihood, Normal, SoftmaxGate

plant = ChaoticMap(seed=3)
episodes = [(y, u) for y, u, _ in plant.record(600)]  # it escapes often, and is restarted
model = models.learn_manifold(episodes, state_dim=2, seed=0)
print(model)

# %% [markdown]
# One linear model cannot follow a cubic. Compare their errors one step ahead, on fresh data.

# %%
y, u, true_states = max(plant.record(600), key=lambda episode: len(episode[0]))
linear = models.subspace_id(episodes, state_dim=2, window=2)
switching_error, linear_error = (np.std((m.predict(y, u) - y)[1:]) for m in (model, linear))
print(f"switching {switching_error:.3f}, linear {linear_error:.3f}")

assert switching_error < 0.7 * linear_error

# %% [markdown]
# ## The model, from nodes
#
# The last state picks a mode through a gate. The mode picks the dynamics, and all modes share one
# view of the outputs.

# %%
learned = model.arrays
modes = len(learned["A"])

g = fg.Graph()
s = g.discrete("s", modes, over="time")
x, outputs = g.real("x", 2, over="time"), g.real("y", 3, over="time")
push = g.input("u", 1, over="time")
drift = fg.select(learned["A"], s) @ x.prev + fg.select(learned["b"], s)
g.add(
    Categorical(s.first, np.full(modes, 1 / modes)),
    Normal(x.first, 0.0, cov=2.0),
    SoftmaxGate(s, x.prev, learned["gate"], learned["gate_bias"], points=4),
    Normal(x, drift + learned["B"] @ push.prev, cov=learned["Q"]),
    Normal(outputs, learned["C"] @ x + learned["d"], cov=learned["R"]),
)

filtered = fg.infer(g, {"y": y, "u": u}, schedules.Filter("gpb1"))
assert np.allclose(filtered["x"], model.states(y, u))
pictures.tracking(model, y, u, true_states)

# %% [markdown]
# ## The controller, from nodes
#
# Two costs make it a control problem. `fg.Controller` filters each measurement, plans from the
# belief and returns the plan's first input. Its horizon counts the present step.

# %%
g.add(Cost(learned["C"] @ x + learned["d"], weight=40.0), Cost(push, weight=1.0))
by_hand = fg.Controller(g, push, horizon=4, measured="y", filtering=schedules.Filter("gpb1"))
path = ChaoticMap(seed=4).trial(by_hand)  # control begins at step 100


def rms(states):
    return np.sqrt((states**2).sum(1).mean())


print(f"RMS {rms(path[:100]):.2f} left alone, {rms(path[121:]):.2f} under control")
assert rms(path[121:]) < 0.45 < rms(path[:100])
pictures.control(path, start=100)

# %% [markdown]
# ## Control as inference
#
# The paper takes the input from the posterior over paths, weighted by `exp(-cost)`. That is an
# ordinary graph. The path leaves from a known state, the input is a hidden variable whose prior is
# its own cost, and each `CostLikelihood` is evidence that the outputs are near the goal. The
# noise is turned down, so that the posterior does not count on luck.

# %%
reading = plant.output(np.array([0.3, 0.15]))
here = model.states([reading], [[0.0]])[0]

paths = fg.Graph()
s, x = paths.discrete("s", modes, over="time"), paths.real("x", 2, over="time")
push = paths.real("u", 1, over="time")
drift = fg.select(learned["A"], s) @ x.prev + fg.select(learned["b"], s)
paths.add(
    Categorical(s.first, np.full(modes, 1 / modes)),
    Normal(x.first, here, cov=0.0),
    Normal(push, 0.0, cov=1.0),
    SoftmaxGate(s, x.prev, learned["gate"], learned["gate_bias"], points=4),
    Normal(x, drift + learned["B"] @ push.prev, cov=0.01 * learned["Q"]),
    CostLikelihood(learned["C"] @ x + learned["d"], weight=40.0),
)
paths.draw()

# %% [markdown]
# The backward messages of `ForwardBackward` carry the costs to the first input.

# %%
post = fg.infer(paths, {}, schedules.ForwardBackward(), sizes={"time": 4})
print(np.asarray(post["u"])[:3, 0].round(2))

# %% [markdown]
# `models.PathIntegralController` runs these messages after each measurement. It averages the input
# over the next mode by that mode's prior, since no input picks it. It also charges each mode for
# how much it magnifies the filter's error.

# %%
pilot = models.PathIntegralController(model, goal=0.0, output_cost=40.0, input_cost=1.0, horizon=3)
first = pilot.act(reading)
print(pilot.schedule, first.round(2))
assert first < -0.3
assert abs(np.asarray(post["u"])[0] - first) < 0.2

pilot = models.PathIntegralController(model, goal=0.0, output_cost=40.0, input_cost=1.0, horizon=3)
assert abs(rms(ChaoticMap(seed=4).trial(pilot)[121:]) - rms(path[121:])) < 0.02
