# %% [markdown]
# # From a dated series to a checked forecast
#
# Carbon dioxide at Mauna Loa, by month. Five months have no reading, and stay as gaps. We hold back
# the last two years, to test the forecast on.

# %%
import numpy as np
from statsmodels.datasets import co2

import factorgraph as fg
from factorgraph import models

monthly = co2.load_pandas().data.co2.resample("MS").mean()
past, future = monthly[:"1999"], monthly["2000":]
data = {"y": past}

# %% [markdown]
# The model is a trend and a yearly pattern of four sinusoids, each of which may drift. As a first
# try, let nothing drift: a variance that starts at zero stays there, which leaves a regression on
# a straight line. Under a sound model the one-step residuals are white noise of unit variance.

# %%
model = models.structural("linear", season=12, harmonics=4)
first = fg.fit(model, data, parameters={"level_var": 0.0, "slope_var": 0.0, "season_var": 0.0})
post = fg.infer(first.graph, data)
post.plot_residuals("y")
assert post.residual_tests("y")["p white"].item() < 1e-6

# %% [markdown]
# The residuals stay on one side for years at a time, so the trend is no straight line. Let the fit
# choose how much each part drifts.

# %%
fit = fg.fit(model, data)
print(f"AIC {first.aic:.0f} before, {fit.aic:.0f} now")
print(fit.summary())

post = fg.infer(fit.graph, data)
post.plot_residuals("y")
tests = post.residual_tests("y")
print(tests.round(3).T)
assert tests["p white"].item() > 0.01

# %% [markdown]
# Those residuals pass. Each part of the model is a variable, with a belief at every month. The
# slope shows that the rise has quickened.

# %%
post["slope"].plot()
yearly = 12 * post["slope"].mean.squeeze()
print(f"ppm a year: {yearly[0]:.2f} in 1958, {yearly[-1]:.2f} in 1999")
assert yearly[-1] > 1.5 * yearly[0]

# %% [markdown]
# The forecast continues the calendar. Hold its 95% band against the two years that it has not seen.

# %%
ahead = post.forecast(len(future))["y"]
ahead.plot(truth=future)
assert (ahead.mean.time == future.index).all()

errors = (future.to_numpy()[:, None] - ahead.mean) / ahead.std
print(f"{(abs(errors) < 1.96).sum().item()} of {len(future)} months are within the band")
assert np.mean(abs(errors) < 1.96) > 0.9
