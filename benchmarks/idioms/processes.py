"""Fifty functions in the styles of process-control code, with arguments as in `robotics`."""

import functools
import math
from types import SimpleNamespace

import numpy
import numpy as np
import scipy.linalg as la
from scipy import special
from scipy.special import expit, logsumexp, softmax

DT = 0.05
PLANT = {"area": np.array([28.0, 32, 28, 32]), "outlet": 0.07, "split": (0.7, 0.6)}
RATES = SimpleNamespace(forward=2.0, back=0.5)
STOICHIOMETRY = np.array([[-1, 0], [1, -1], [0, 1]])
A = np.array([[-0.5, 0.2, 0.0], [0.1, -0.3, 0.1], [0.0, 0.4, -0.8]])
OPENING, FLOW = [-2, -1, 0, 0.5, 2], [0, 0.1, 0.4, 0.8, 1]


def stirred_tank(x, u):
    concentration, temperature = abs(x[0]), 350 + 10 * x[1]
    rate = 7.2e10 * np.exp(-8750 / temperature) * concentration
    change = np.empty(2)
    change[0] = 1 - concentration - rate
    change[1] = 350 - temperature + 209 * rate + 2.09 * (300 + u[0] - temperature)
    return change


def four_tanks(x, u):
    out = PLANT["outlet"] * np.sqrt(2 * 981 * np.maximum(x[:4], 0))
    a, b = PLANT["split"]
    into = np.array([a * u[0], b * u[1], (1 - b) * u[1], (1 - a) * u[0]], float)
    into[:2] += out[2:]
    return x[:4] + DT * (into - out) / PLANT["area"]


def draining_tank(x, u):
    return x[0] + DT * (u[0] - (0.3 * np.sqrt(x[0]) if x[0] > 0 else 0))


def coupled_tanks(x, u):
    head = -np.diff(x, append=0)
    flow = np.sign(head) * np.sqrt(np.abs(head))
    return x + DT * (np.insert(flow[:-1], 0, u[0]) - flow)


def weir(x, u):
    if x[0] <= 0:
        return 0.0
    elif x[0] < 1:
        return 1.84 * x[0] ** 1.5
    else:
        return 1.84 + 2.76 * (x[0] - 1)


def valve_curve(x, u):
    return np.interp(u, OPENING, FLOW) * np.sqrt(abs(x[0] - x[1]))


def equal_percentage_valve(x, u):
    return 50 ** (np.clip(u, 0.0, 1.0) - 1)


def pump_curve(x, u):
    return np.poly1d([-0.4, 0.1, 30])(x[0]) * u[0] ** 2


def thermocouple(x, u):
    return np.polynomial.polynomial.polyval(x[:2], [0, 25.08, 0.078, -0.25])


def thermistor(x, u):
    log = np.log(1e4 * np.exp2(x[0]))
    return np.reciprocal(1.1e-3 + 2.3e-4 * log + 8.7e-8 * log**3) - 273.15


def dead_band(x, u):
    error = x.copy()
    error[np.abs(error) < 0.5] = 0.0
    return error


def backlash(x, u):
    if u[0] - x[0] > 0.2:
        return u[0] - 0.2
    if u[0] - x[0] < -0.2:
        return u[0] + 0.2
    return x[0]


def thermostat(x, u):
    on = x[0] < -0.5 or (x[1] > 0 and not x[0] > 0.5)
    return [x[0] + DT * (3.0 * on - x[0]), float(on)]


def rate_limit(x, u):
    return x[:2] + np.clip(u - x[:2], a_min=-0.1, a_max=0.1)


def anti_windup(x, u):
    wanted = 2 * (u[0] - x[0]) + x[1]
    applied = min(max(wanted, -1.0), 1.0)
    integral = x[1] + DT * (u[0] - x[0]) if applied == wanted else x[1]
    return np.array((applied, integral))


def split_range(x, u):
    return np.select([u < -0.5, u > 0.5], [u + 0.5, u - 0.5], default=0.0)


def dead_time(x, u):
    line = np.roll(x, 1)
    line[0] = u[0]
    return line


def shift_register(x, u):
    x[1:] = x[:-1]
    x[0] = u.sum()
    return x


def moving_average(x, u):
    return np.convolve(x, np.ones(3) / 3, mode="valid")


def median_of_three(x, u):
    return np.median(x[:3])


def trimmed_mean(x, u):
    return np.sort(x)[1:-1].mean()


def high_select(x, u):
    return max(x)


def uniformity(x, u):
    return numpy.array([x.std(ddof=1), np.var(x), np.ptp(x)])


def blend(x, u):
    return np.average(x[:3], weights=np.exp(x[3:]))


def converter(x, u):
    return np.floor(np.clip(x[:2], -2, 2) * 256).astype(int) / 256


def heat_rod(x, u):
    padded = np.pad(x, 1, mode="edge")
    padded[0] = u[0]
    return x + 0.2 * np.diff(padded, 2)


def heat_rod_by_loop(x, u):
    new = np.copy(x)
    for i in range(1, len(x) - 1):
        new[i] += 0.2 * (x[i - 1] - 2 * x[i] + x[i + 1])
    new[[0, -1]] = u
    return new


def implicit_diffusion(x, u):
    k = 0.1 + u[0] ** 2
    M = np.diag(np.full(6, 1 + 2 * k)) - k * (np.eye(6, k=1) + np.eye(6, k=-1))
    return la.solve(M, x)


def heat_exchanger(x, u):
    hot, cold = 5 + abs(x[0]), 5 + abs(x[1])
    return hot if np.isclose(hot, cold) else (hot - cold) / np.log(hot / cold)


def radiating_zones(x, u):
    power = (3 + x[:3]) ** 4
    return -np.subtract.outer(power, power).sum(axis=1)


def column(x, u):
    liquid = expit(x)
    vapour = 2.5 * liquid / (1 + 1.5 * liquid)
    change = np.zeros(x.shape)
    change[1:-1] = u[0] * (liquid[:-2] - liquid[1:-1]) + u[1] * (vapour[2:] - vapour[1:-1])
    change[0], change[-1] = vapour[1] - liquid[0], liquid[-2] - vapour[-1]
    return change


def flash_by_newton(x, u):
    feed, K, share = softmax(x[:3]), np.array([3.0, 1.1, 0.3]), 0.5
    for _ in range(4):
        terms = (K - 1) / (1 + share * (K - 1))
        share = np.clip(share + np.sum(feed * terms) / np.sum(feed * terms**2), 0, 1)
    return share


def mass_action(x, u):
    c = np.exp(x[:3])
    rates = [RATES.forward, RATES.back] * np.prod(c[:, None] ** (STOICHIOMETRY < 0), axis=0)
    return STOICHIOMETRY @ rates


def _monod(substrate, most, half=0.5):
    return most * substrate / (half + substrate)


def fermenter(x, u, growth=functools.partial(_monod, most=0.4)):  # noqa: B008
    cells, sugar = np.fmax(x[:2], 0)
    return np.asarray([growth(sugar) * cells, u[0] - 2 * growth(sugar) * cells], dtype="float64")


def acidity(x, u):
    return -np.log10((x[0] + np.sqrt(x[0] ** 2 + 4e-4)) / 2)


def pipe_friction(x, u):
    reynolds = 100 + 3000 * abs(x[0])
    return 64 / reynolds if reynolds < 2300 else 0.316 * reynolds**-0.25


def battery(x, u):
    charge = x[0] - DT * (0.98 * u[0] if u[0] < 0 else u[0])
    return np.atleast_1d(3 + np.interp(charge, OPENING, FLOW, left=-1) - 0.05 * u[0])


def scheduled_gain(x, u):
    scheduled = A.copy()
    scheduled[0, 0] *= 1 + x[3] ** 2
    return scheduled.dot(x[:3])


def exact_discretisation(x, u):
    M = np.zeros((4, 4))
    M[:3, :3], M[0, 3] = A * np.exp(x[3]), 1
    return (la.expm(M * 2.0) @ np.append(x[:3], u[0]))[:3]


def steady_state(x, u):
    return -np.linalg.inv(A - np.diag(x[:3] ** 2)) @ np.r_[u, 0.0]


def local_models(x, u):
    models = np.stack([A, A.T, 2 * A])
    return np.einsum("k,kij,j->i", special.softmax(x[3:]), models, x[:3])


def bilinear(x, u):
    return np.tensordot(u, np.array([A, A @ A]), axes=1) @ x[:3]


def soft_sensor(x, u):
    hidden = np.tanh(np.linspace(-1, 1, 24).reshape(4, 6) @ x)
    return np.logaddexp(0, hidden).sum(keepdims=True)


def smooth_peak(x, u):
    return logsumexp(10 * x) / 10


def gaussian_cost(x, u):
    cov = np.eye(3) + np.outer(x[3:], x[3:])
    white = la.solve_triangular(np.linalg.cholesky(cov), x[:3], lower=True)
    return white @ white + np.linalg.slogdet(cov).logabsdet


def tariff(x, u):
    prices = np.array([0.1, 0.3, 0.2])
    return prices[np.searchsorted([-1, 1], x[0])] * np.linalg.norm(u, 1)


def total_flow(x, u):
    from numpy import trapezoid, zeros

    totals = zeros(2)
    totals[0], totals[1] = trapezoid(x, dx=DT), np.linalg.norm(x, np.inf)
    return totals


def alarm(x, u):
    return 100.0 * np.count_nonzero(x > 1) if np.any(x > 1) else x @ x


def checked_level(x, u):
    if x[0] < -50:
        raise ValueError("the level is below the tank")
    return np.log(x[0] + 50) * math.sqrt(2)


def seasonal_load(x, u):
    return x[0] + math.sin(x[1])
