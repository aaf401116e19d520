# %% [markdown]
# # A motor: from an irregular log to a controller
#
# A DC motor follows two differential equations, in its current i and its speed w:
#
#     L di/dt = volts - R i - K w
#     J dw/dt = K i - b w + a random load
#
# We write them as they stand. The rates are affine in the state, so `SDE` discretises them exactly,
# whatever the gap between two rows.

# %%
import numpy as np
import pandas as pd
from scipy.integrate import solve_ivp

import factorgraph as fg
from factorgraph import schedules
from factorgraph.nodes import SDE, Cost, Normal


def motor(R, L, K, J, b, load, ammeter, tachometer):
    g = fg.Graph()
    x, volts = g.real("x", ["i", "w"], over="time"), g.input("volts", over="time")
    current, speed = g.real("current", over="time"), g.real("speed", over="time")
    F, G = fg.array([[-R / L, -K / L], [K / J, -b / J]]), fg.array([[1 / L], [0]])
    return g.add(
        Normal(x.first, 0.0, cov=0.0),  # it starts at rest
        SDE(x, F @ x.prev + G @ volts.prev, diffusion=[0, (load / J) ** 2]),
        Normal(current, x["i"], cov=ammeter**2),
        Normal(speed, x["w"], cov=tachometer**2),
    )


# %% [markdown]
# The log is ten seconds of a simulated motor. Its three series share no clock: the voltage is
# written down when it changes, the current about every 10 ms, and the speed about every 50 ms.

# %%
truth = {"R": 1.2, "L": 0.02, "K": 0.08, "J": 6e-4, "b": 4e-4, "load": 2e-3}
truth |= {"ammeter": 0.05, "tachometer": 0.5}
rng = np.random.default_rng(0)


def clock(count):
    seconds = np.append(0, np.sort(rng.uniform(0, 10, count - 1)))
    return pd.Timestamp("2024-05-01 09:00") + pd.to_timedelta(seconds, "s")


volts = pd.Series(rng.uniform(-12, 12, 40), clock(40))
blank = {"current": pd.Series(np.nan, clock(1000)), "speed": pd.Series(np.nan, clock(200))}
drawn = fg.sample(motor(**truth), {"volts": volts, **blank}, seed=1)
log = {name: drawn[name].squeeze().to_series()[each.index] for name, each in blank.items()}
log["volts"] = volts

# %% [markdown]
# Start from rough guesses. A first try leaves the random load out, as a least-squares fit of the
# simulated response would. Its speed residuals are correlated, so its standard errors would
# mislead.

# %%
guesses = {"R": 2, "L": 0.01, "K": 0.05, "J": 1e-3, "b": 1e-3, "load": 1e-2}
guesses |= {"ammeter": 0.1, "tachometer": 1}
unknown = {name: fg.Parameter(name, x, bounds=(x / 100, None)) for name, x in guesses.items()}

first = fg.fit(motor(**unknown | {"load": 0.0}), log)
post = fg.infer(first.graph, log, schedules.Filter())  # residuals need no smoothing
post.plot_residuals("speed")
assert post.residual_tests("speed")["p white"].item() < 1e-3

# %% [markdown]
# Go on from there, with the load's intensity free too. Both sensors then pass, and each constant
# lies within three standard errors of the truth.

# %%
fit = fg.fit(motor(**unknown), log, parameters=first)
table = fit.summary()[["estimate", "stderr"]].assign(truth=pd.Series(truth))
print(table, f"\nAIC {first.aic:.0f} before, {fit.aic:.0f} now")
assert (abs(table.estimate - table.truth) < 3 * table.stderr).all()

post = fg.infer(fit.graph, log, schedules.Filter())
post.plot_residuals("speed")
for sensor in ("current", "speed"):
    assert post.residual_tests(sensor)["p white"].item() > 0.01

# %% [markdown]
# The fitted graph holds no sampling rate, so the controller may have its own. Give it a period of
# 20 ms, a speed to reach and a limit of 12 V, and let it read only the tachometer. SciPy plays the
# real motor.

# %%
plant = fit.graph
plant.step = 0.02
goal, change = plant["x"]["w"] - 100.0, plant["volts"] - plant["volts"].prev
plant.add(Cost(goal), Cost(change, weight=1.0))
controller = fg.Controller(plant, "volts", 15, measured="speed", limits=12.0)


def rates(t, state, volts):
    (i, w), (R, L, K, J, b, *_) = state, truth.values()
    return (volts - R * i - K * w) / L, (K * i - b * w) / J


state, speeds = np.zeros(2), []
for _ in range(50):
    (command,) = controller.act(state[1] + rng.normal(0, truth["tachometer"]))
    state = solve_ivp(rates, (0, 0.02), state, args=(command,), rtol=1e-8).y[:, -1]
    speeds.append(state[1])
print(f"{speeds[9]:.1f} rad/s after 0.2 s, and {np.mean(speeds[25:]):.1f} on average after 0.5 s")
assert abs(np.array(speeds[25:]) - 100).max() < 2
