# %% [markdown]
# # Holding level limits through faults
#
# A pump fills a header tank, which feeds a supply tank. Pumping costs money, so we want the supply
# level as low as it can be without ever going under 1 m. The header must not spill at 0.9 m. Two
# things will break: the supply tank's gauge sticks, and later that tank springs a leak.

# %%
import numpy as np

import factorgraph as fg
from factorgraph import plots, schedules
from factorgraph.nodes import Categorical, Constraint, Cost, Normal

STEPS, STICKS, LEAKS, FLOOR, BRIM = 150, 40, 90, 1.0, 0.9

# %% [markdown]
# ## The plant and its faults
#
# Each fault is a Markov chain. A leak picks another flow matrix. A stuck gauge repeats its last
# reading, so that mode picks `gauge.prev` in place of the level. A coarse meter on the outflow is
# all that is then left to go by.

# %%
plant = fg.Graph()
level, pump = plant.real("level", ["header", "supply"], "time"), plant.input("pump", 1, "time")
gauge, meter = plant.real("gauge", 1, "time"), plant.real("meter", 1, "time")
tank = plant.discrete("tank", ["sound", "leaking"], "time")
needle = plant.discrete("needle", ["free", "stuck"], "time")
for mode in (tank, needle):
    plant.add(Categorical(mode.first, [1.0, 0.0]))
    plant.add(Categorical(mode, fg.select([[0.995, 0.005], [0.001, 0.999]], mode.prev)))
flow = fg.select([[[0.8, 0.0], [0.2, 0.9]], [[0.8, 0.0], [0.2, 0.87]]], tank)
shown = fg.select([level["supply"], gauge.prev], needle)
plant.add(
    Normal(level.first, [0.65, 1.3], cov=0.02**2),
    Normal(level, flow @ level.prev + [[1.0], [0.0]] @ pump.prev, cov=0.004**2),
    Normal(gauge.first, level.first["supply"], cov=0.01**2),
    Normal(gauge, shown, cov=fg.select([0.01**2, 1e-4**2], needle)),
    Normal(meter, 0.1 * level["supply"], cov=0.002**2),
    Cost(pump),
    Cost(level["supply"], weight=0.02),
)

# %% [markdown]
# ## Limits
#
# The levels are never known exactly, so each limit comes with the chance that it must hold. The
# pump has a range, and can change only so fast.


# %%
def limited(probability):
    return plant.copy().add(
        Constraint(level["supply"], lower=FLOOR, probability=probability),
        Constraint(level["header"], upper=BRIM, probability=probability),
        Constraint(pump - pump.prev, -0.1, 0.1),
    )


start = {"level": [0.6, 1.15], "tank": "sound", "pump.prev": 0.1}
policy = fg.plan(limited(0.999), pump, 12, start, limits=(0.0, 0.4))
print(policy, "\nlowest planned level:", policy.path["level"][:, 1].min().item())
assert policy.feasible

# %% [markdown]
# From an empty header, nothing can save the supply level. The plan does the least harm, keeps
# the pump's limits, and says what gave way.

# %%
start = {"level": [0.0, 1.05], "tank": "leaking", "pump.prev": 0.0}
late = fg.plan(limited(0.999), pump, 12, start, limits=(0.0, 0.4))
print(late, "\n", late.violations.max("time").to_series().round(3))
assert not late.feasible and np.isclose(late.action, 0.1)

# %% [markdown]
# ## The loop
#
# We run the plant with both faults on a timetable, which the controller does not see. One
# controller keeps its limits with a chance of 99.9%, and the other of 50%, which bounds the mean.


# %%
def trial(probability):
    options = {"measured": [gauge, meter], "limits": (0, 0.4), "filtering": schedules.Filter("imm")}
    pilot = fg.Controller(limited(probability), pump, 12, **options)
    steps = np.arange(STEPS)
    faults = {
        "needle": np.where(steps < STICKS, "free", "stuck"),
        "tank": np.where(steps < LEAKS, "sound", "leaking"),
    }
    return fg.simulate(pilot, plant, STEPS, data=faults, seed=0)


careful, careless = trial(0.999), trial(0.5)
low = [(run["level"][:, 1] < FLOOR).sum().item() for run in (careful, careless)]
print(f"Steps under the floor: {low[0]} with chance constraints, {low[1]} with bounds on the mean.")
assert low[0] == 0 < low[1] and careful["level"][:, 0].max() < BRIM

# %% [markdown]
# While the tank is sound, the controller keeps enough water in hand to ride out a new leak,
# and a little more once the gauge has stuck. When the meter shows the leak, it pumps harder.

# %%
plots.plot_loop(careful, ["level", "needle", "tank", "pump"], limits={"level": (FLOOR, BRIM)})
