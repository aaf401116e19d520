# %% [markdown]
# # Message passing, from three variables to a planted fault
#
# Every answer that the toolkit gives comes from messages between factors and variables. This
# tutorial works the messages of a small tree by hand, checks them against the stepper, closes a
# loop, and then uses the same messages to find a broken sensor.

# %%
import numpy as np

import factorgraph as fg
from factorgraph import schedules
from factorgraph.nodes import Categorical, Normal, Table

# %% [markdown]
# ## Three variables
#
# Clouds bring rain, and rain wets the lawn. The joint distribution is a product of three factors:
#
#     prior -- cloudy -- weather -- rain -- lawn -- wet

# %%
PRIOR = np.array([0.6, 0.4])
WEATHER = np.array([[0.9, 0.1], [0.3, 0.7]])  # rows: cloudy; columns: rain
LAWN = np.array([[0.8, 0.2], [0.1, 0.9]])  # rows: rain; columns: wet

g = fg.Graph()
cloudy, rain, wet = (g.discrete(name, ["no", "yes"]) for name in ("cloudy", "rain", "wet"))
prior = Categorical(cloudy, PRIOR)
weather = Categorical(rain, fg.select(WEATHER, cloudy))
lawn = Categorical(wet, fg.select(LAWN, rain))
g.add(prior, weather, lawn)
g.draw()

# %% [markdown]
# The lawn is wet. Did it rain? Summing the joint table would do here, but that table doubles with
# each variable. Sum-product does the same sums one factor at a time, with two rules:
#
# - A variable sends a factor the product of its data and of its *other* factors' messages.
# - A factor sends a variable its table, weighted by its *other* variables' messages and summed over
#   those variables.
#
# A leaf has no others, so it can start. Five edges carry ten messages: in to one variable, and out.

# %%
data = {"wet": "yes"}
run = fg.start(g, data, schedules.SumProduct())
for step in run:
    print(step.message["probs"].values.round(3), step.title)

# %% [markdown]
# Two messages reach `rain`. One sums over the clouds, and says what to expect before looking at the
# lawn. The other is the likelihood of a wet lawn. The belief is their product.

# %%
expected, likelihood = PRIOR @ WEATHER, LAWN[:, 1]
assert np.allclose(run.message(weather, rain)["probs"], expected)
assert np.allclose(run.message(lawn, rain)["probs"], likelihood / likelihood.sum())

post = run.finish()
assert np.allclose(post["rain"].probs, expected * likelihood / (expected @ likelihood))
print("P(rain | wet) =", post["rain"].probs.values[1].round(3))

# %% [markdown]
# With a maximum in place of each sum, the same messages find the most probable joint state.

# %%
search = fg.start_most_probable(g, data, schedules.SumProduct())
best = search.finish()
largest = (PRIOR[:, None] * WEATHER).max(0)
assert np.allclose(search.message(weather, rain)["probs"], largest / largest.sum())
print({name: best[name].item() for name in ("cloudy", "rain")})

# %% [markdown]
# ## The order matters
#
# A message is right only once those that it is made from are. Here `weather` reports to `cloudy`
# before the news of the lawn has reached `rain`, so the clouds keep their prior. The result knows.


# %%
def hasty(kit):
    return [kit.send(weather, cloudy), kit.send(lawn, rain), kit.send(weather, rain)]


def patient(kit):
    return [kit.send(lawn, rain), kit.send(weather, cloudy), kit.send(weather, rain)]


early, late = (fg.infer(g, data, schedules.Written(order)) for order in (hasty, patient))
assert np.allclose(early["cloudy"].probs, PRIOR)
assert np.allclose(late["cloudy"].probs, post["cloudy"].probs)
assert (early.exact, late.exact) == (False, True)

# %% [markdown]
# ## A loop
#
# Let clouds also keep the lawn damp. Now each message waits for another around the loop, no order
# works, and `SumProduct` says so. Loopy propagation starts every message flat and repeats the same
# two rules until nothing moves. News then comes round twice, so its beliefs are approximate.

# %%
looped = g.copy().add(Table([cloudy, wet], [[3, 1], [1, 3]]))
try:
    fg.infer(looped, schedule=schedules.SumProduct())
except fg.ScheduleError as error:
    print(error)

run = fg.start(looped, schedule=schedules.Loopy())
changes = run.trace("largest change")["change"].values
print(
    f"The largest change falls from {changes[0]:.2g} to {changes[-1]:.0e} in {len(changes)} turns."
)
print("loopy:", run.finish()["rain"].probs.values, "exact:", fg.infer(looped)["rain"].probs.values)

# %% [markdown]
# ## Gaussian messages are the Kalman smoother
#
# A tank's level drifts, and a gauge reads it each hour. Written out, that chain is a tree. Sums
# become integrals, and a message is a mean and a covariance. The message from the dynamics to the
# level is the Kalman filter's prediction. The one that comes back holds all the later readings.

# %%
tank = fg.Graph()
level, gauge = tank.real("level", 1, over="time"), tank.real("gauge", 1, over="time")
drift, reading = Normal(level, level.prev, cov=0.04), Normal(gauge, level, cov=0.25)
tank.add(Normal(level.first, 10.0, cov=1.0), drift, reading)
truth = fg.sample(tank, sizes={"time": 24}, seed=3)
sound = {"gauge": truth["gauge"]}

run = fg.start(tank, sound, schedules.SumProduct())
run.finish()
filtered = fg.infer(tank, sound, schedules.Filter())["level"]
prediction = run.message(drift, level, time=5)
assert np.allclose(prediction["mean"], filtered.mean[4])
assert np.allclose(prediction["cov"], filtered.cov[4] + 0.04)

# %% [markdown]
# ## A planted fault
#
# At one hour the gauge's decimal point slips. Inference runs without complaint, and the level has
# a hump that never was.

# %%
faulty = {"gauge": truth["gauge"].copy()}
faulty["gauge"][15] *= 10
fg.infer(tank, faulty)["level"].plot(truth=truth["level"])

# %% [markdown]
# Messages also flow *to* each reading, and say what all the others expect of it. The diagnosis
# holds each reading against its message. The fault comes first, and its neighbours follow, since it
# spoils what is expected of them.

# %%
run = fg.start(tank, faulty, schedules.SumProduct())
found = run.diagnose(most=3)
print(found)
assert run.goto(found[0]).receiver == "gauge.at(time=15)"

# %% [markdown]
# Three messages meet at that hour's level. The past and the future agree, and the reading does not.

# %%
meeting = {
    "past": run.message(drift, level, time=15),
    "future": run.message(drift, level.prev, time=16),
    "reading": run.message(reading, level, time=15),
}
for name, message in meeting.items():
    print(f"{name:8}{message['mean'].item():7.2f} +- {np.sqrt(message['cov'].item()):.2f}")
assert abs(meeting["past"]["mean"] - meeting["future"]["mean"]).item() < 1.5

# %% [markdown]
# To test that explanation, silence the one message and let the run go on. The hump is gone, and the
# beliefs are those of a series with a gap there.

# %%
run = fg.start(tank, faulty, schedules.SumProduct())
run.until(edge="Normal(gauge.at(time=15) | level.at(time=15)) -> level.at(time=15)")
run.replace(precision=0.0, shift=0.0)
mended = run.finish()["level"]
mended.plot(truth=truth["level"])

gap = {"gauge": faulty["gauge"].where(faulty["gauge"]["time"] != 15)}
assert np.allclose(mended.mean, fg.infer(tank, gap)["level"].mean)

# %% [markdown]
# `SumProduct` is for reading. The default schedules send fewer and larger messages, far faster, and
# `diagnose` works on them too. [The debugging tutorial](05_debugging.py) goes on from here.
