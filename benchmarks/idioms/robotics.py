"""Fifty functions in the styles of robotics code. Each takes a state of six and an input of two."""

import dataclasses

import numpy as np
import scipy.linalg
from numpy import arctan2, array, cos, pi, sin, zeros
from numpy.linalg import inv, norm, solve
from scipy.linalg import block_diag, expm

DT = 0.1
BEACONS = np.array([[0.0, 5.0], [4.0, -3.0], [-6.0, 1.0]])
INERTIA = np.diag([0.02, 0.03, 0.05])
CAMERA = np.array([[500.0, 0, 320], [0, 500, 240], [0, 0, 1]])


def _wrap(angle):
    return (angle + pi) % (2 * pi) - pi


def _hat(w):
    return np.array([[0, -w[2], w[1]], [w[2], 0, -w[0]], [-w[1], w[0], 0]], dtype=float)


def _rotation(angle):
    c, s = cos(angle), sin(angle)
    return array([[c, -s], [s, c]])


def _pose(x):
    T = np.eye(3)
    T[:2, :2] = _rotation(x[2])
    T[:2, 2] = x[:2]
    return T


def unicycle(x, u):
    out = np.zeros(3)
    out[0] = x[0] + DT * u[0] * np.cos(x[2])
    out[1] = x[1] + DT * u[0] * np.sin(x[2])
    out[2] = _wrap(x[2] + DT * u[1])
    return out


def bicycle(x, u):
    steer = max(-0.5, min(0.5, u[1]))
    slip = np.arctan(0.5 * np.tan(steer))
    rates = [x[3] * cos(x[2] + slip), x[3] * sin(x[2] + slip), x[3] * sin(slip) / 1.4, u[0]]
    return x[:4] + DT * np.array(rates, dtype=np.float64)


def constant_turn(x, u):
    px, py, v, heading, rate, _ = x
    if abs(rate) < 1e-4:
        return array([px + v * DT * cos(heading), py + v * DT * sin(heading)])
    turned = heading + rate * DT
    return array(
        [px + v / rate * (sin(turned) - sin(heading)), py + v / rate * (cos(heading) - cos(turned))]
    )


def differential_drive(x, u):
    x = np.asarray(x, dtype=float).copy()
    x[:2] += DT * np.mean(u) * np.r_[cos(x[2]), sin(x[2])]
    x[2] += DT * np.diff(u)[0] / 0.3
    return x


def ranges(x, u):
    return np.linalg.norm(BEACONS - x[:2], axis=1)


def range_and_bearing(x, u):
    readings = []
    for beacon in BEACONS:
        gap = beacon - x[:2]
        readings.extend([norm(gap), _wrap(arctan2(gap[1], gap[0]) - x[2])])
    return np.array(readings)


def nearest_beacon(x, u):
    return BEACONS[np.argmin([norm(beacon - x[:2]) for beacon in BEACONS])]


def time_differences(x, u):
    return np.diff(np.hypot(*(BEACONS - x[:2]).T)) / 343.0


def radar(x, u):
    distance = norm(x[:3])
    angles = np.degrees([arctan2(x[1], x[0]), np.arcsin(x[2] / distance)])
    return np.hstack([distance, angles, x[:3].dot(x[3:]) / distance])


def pinhole(x, u):
    pixel = CAMERA @ np.append(x[:2], 5 + abs(x[2]))
    return pixel[:2] / pixel[-1]


def distorted_lens(x, u):
    return x[:2] * np.polyval([0.01, -0.2, 1.0], np.inner(x[:2], x[:2]))


def rigid_body(x, u):
    w = x[3:]
    return w + DT * solve(INERTIA, np.r_[u, 0] - np.cross(w, INERTIA @ w))


def rodrigues(x, u):
    angle = norm(x[:3])
    if angle < 1e-9:
        return np.eye(3)
    K = _hat(x[:3] / angle)
    return np.eye(3) + sin(angle) * K + (1 - cos(angle)) * np.linalg.matrix_power(K, 2)


def rotation_by_exponential(x, u):
    return expm(_hat(x[:3])) @ x[3:]


def twist(x, u):
    return scipy.linalg.expm(np.block([[_hat(x[:3]), x[3:, None]], [zeros((1, 4))]]))[:3, 3]


def rotation_angle(x, u):
    return np.arccos(np.clip((np.trace(rodrigues(x, u)) - 1) / 2, -1, 1))


def quaternion_product(x, u):
    p, q = x[:4], np.concatenate(([1.0], 0.5 * DT * x[3:]))
    product = np.empty(4)
    product[0] = p[0] * q[0] - np.dot(p[1:], q[1:])
    product[1:] = p[0] * q[1:] + q[0] * p[1:] + np.cross(p[1:], q[1:])
    product /= norm(product)
    return product


def quaternion_hemisphere(x, u):
    q = x[:4] / norm(x[:4])
    return -q if q[0] < 0 else q


def quaternion_to_euler(x, u):
    w, a, b, c = x[:4] / norm(x[:4])
    lift = 2 * (w * b - c * a)
    pitch = np.copysign(pi / 2, lift) if abs(lift) >= 1 else np.arcsin(lift)
    return np.rad2deg(np.array([arctan2(2 * (w * a + b * c), 1 - 2 * (a * a + b * b)), pitch]))


def quaternion_from_vector(x, u):
    half = norm(x[:3]) / 2
    return np.r_[cos(half), 0.5 * np.sinc(half / pi) * x[:3]]


def accelerometer(x, u):
    return rodrigues(x, u).T.dot([0, 0, 9.81]) + x[3:]


def relative_pose(x, u):
    T = inv(_pose(x[:3])) @ _pose(x[3:])
    return [T[0, 2], T[1, 2], arctan2(T[1, 0], T[0, 0])]


def forward_kinematics(x, u):
    angles = np.cumsum(x[:3])
    return np.array([1.0, 0.8, 0.3]) @ np.column_stack([cos(angles), sin(angles)])


def chain_of_links(x, u):
    T = np.identity(4)
    for angle, length in zip(x[:3], (0.4, 0.3, 0.1), strict=True):
        link = np.eye(4)
        link[:2, :2], link[0, 3] = _rotation(angle), length
        T = T.dot(link)
    return T[:3, -1].flatten()


def _jacobian(q):
    return np.vstack([-np.cumsum(sin(q)[::-1])[::-1], np.flip(np.cumsum(np.flip(cos(q))))])


def manipulability(x, u):
    J = _jacobian(x[:3])
    return np.sqrt(np.linalg.det(J @ J.T))


def damped_least_squares(x, u):
    J = _jacobian(x[:3])
    return J.T @ solve(J @ J.T + 0.01 * np.eye(2), u)


def two_link_arm(x, u):
    q, rate = np.split(x[:4], 2)
    M = zeros((2, 2))
    M[0, 0], M[1, 1] = 3 + 2 * cos(q[1]), 1
    M[0, 1] = M[1, 0] = 1 + cos(q[1])
    C = sin(q[1]) * np.array([[-rate[1], -rate.sum()], [rate[0], 0]])
    return np.concatenate([rate, inv(M) @ (u - C @ rate)])


def _cart_pole(x, force):
    rates = np.zeros_like(x)
    rates[::2] = x[1::2]
    mass = [[1.1, 0.05 * cos(x[2])], [0.05 * cos(x[2]), 0.03]]
    rates[1::2] = solve(mass, [force + 0.05 * x[3] ** 2 * sin(x[2]), 0.49 * sin(x[2])])
    return rates


def cart_pole_by_runge_kutta(x, u):
    x = x[:4]
    k1 = _cart_pole(x, u[0])
    k2 = _cart_pole(x + DT / 2 * k1, u[0])
    k3 = _cart_pole(x + DT / 2 * k2, u[0])
    return x + DT / 6 * (k1 + 2 * k2 + 2 * k3 + _cart_pole(x + DT * k3, u[0]))


@dataclasses.dataclass
class _Drone:
    mass: float = 0.8
    mixer: np.ndarray = dataclasses.field(default_factory=lambda: np.array([[1.0, 1], [-0.2, 0.2]]))

    def drag(self, v):
        return -0.1 * norm(v) * v

    def step(self, x, u):
        thrust, torque = self.mixer @ np.clip(u, 0, None)
        force = np.zeros(3)
        force[:2] = _rotation(x[2])[:, 1] * thrust + self.drag(x[3:5])
        force[1] -= 9.81 * self.mass
        force[2] = torque
        return x + DT * np.hstack((x[3:], force / self.mass))


planar_drone = _Drone().step


def bouncing_ball(x, u):
    height, speed = x[0] + DT * x[1], x[1] - 9.81 * DT
    if height < 0 and speed < 0:
        height, speed = -height, -0.8 * speed
    return np.array([height, speed])


def stiction(x, u):
    if abs(x[1]) > 0.1 or abs(u[0]) > 0.5:
        return x[1] + DT * (u[0] - 0.4 * np.sign(x[1]))
    return 0


def ground_contact(x, u):
    depth = -x[2]
    return 1e3 * depth**1.5 * (1 - 0.2 * x[5]) if depth > 0 else 0.0


def tyre(x, u):
    slip = np.radians(3 * x[:2])
    return sin(1.9 * np.arctan(10 * slip - 0.97 * (10 * slip - np.arctan(10 * slip))))


def speed_limit(x, u):
    v = x[3:]
    if norm(v) > 1.5:
        v *= 1.5 / norm(v)
    return x


def joint_limits(x, u):
    q = x + DT * np.tile(u, 3)
    q[q > 1] = 1
    q[q < -1] = -1
    return q


def encoder(x, u):
    return np.round(x[:2] * 4096 / (2 * pi)) * 2 * pi / 4096


def compass(x, u):
    return np.mod(90 - np.degrees(x[2]), 360)


def unwrapped_headings(x, u):
    return np.unwrap(3 * x)


def constant_velocity(x, u):
    return np.kron(np.array([[1, abs(u[0])], [0, 1]]), np.eye(3)) @ x


def rotating_pairs(x, u):
    return block_diag(_rotation(u[0]), _rotation(u[1]), np.eye(2)) @ x


def point_cloud(x, u):
    return np.einsum("ij,kj->ki", _rotation(x[2]), BEACONS) + x[None, :2]


def formation_cost(x, u):
    robots = x.reshape(3, 2)
    gaps = norm(robots - np.roll(robots, 1, axis=0), axis=-1)
    return float(np.sum((gaps - 1) ** 2))


def obstacle_cost(x, u):
    return sum(max(0.0, 5 - norm(x[:2] - beacon)) ** 2 for beacon in BEACONS)


def distance_to_segment(x, u):
    a, b = BEACONS[:2]
    share = min(max(np.dot(x[:2] - a, b - a) / np.dot(b - a, b - a), 0), 1)
    return norm(x[:2] - (a + share * (b - a)))


def distance_to_box(x, u):
    outside = np.abs(x[:3]) - [1, 0.5, 0.2]
    return norm(np.maximum(outside, 0)) + min(outside.max(), 0.0)


def huber_cost(x, u):
    total = 0.0
    for error in x[:3]:
        total += 0.5 * error**2 if abs(error) <= 1 else abs(error) - 0.5
    return total


def terrain(x, u):
    heights = np.arange(16.0).reshape(4, 4) ** 0.5
    i, j = int(np.clip(x[0] + 2, 0, 3)), int(np.clip(x[1] + 2, 0, 3))
    return x[2] - heights[i, j]


def gears(x, u):
    return [3.5, 2.1, 1.4][int(np.digitize(x[3], [-0.5, 0.5]))] * u[0]


def orbit(x, u):
    r, v = np.array_split(x, 2)
    return np.stack([v, -r / norm(r) ** 3]).ravel()


def principal_axis(x, u):
    return np.linalg.eigvalsh(INERTIA + np.outer(x[:3], x[:3]))[-1]
