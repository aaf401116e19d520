"""A published pose graph of 10,000 poses and 64,311 edges, against GTSAM."""

import numpy as np
from contest import Contest, Row
from numpy.testing import assert_allclose

import factorgraph as fg
from factorgraph import schedules
from factorgraph.nodes import Nonlinear, Normal

ANCHOR = 1e-3


def between(p, q):
    c, s, d = np.cos(p[2]), np.sin(p[2]), q - p
    return [c * d[0] + s * d[1], c * d[1] - s * d[0], d[2]]


def manhattan():
    """Neither side's time includes reading the file, and only ours includes building the graph."""
    import gtsam

    factors, initial = gtsam.load2D(gtsam.findExampleDataFile("w10000.graph"))
    edges = [factors.at(i) for i in range(factors.size())]
    a, b = np.array([edge.keys() for edge in edges]).T
    moves = np.array([[(z := edge.measured()).x(), z.y(), z.theta()] for edge in edges])
    start = gtsam.utilities.extractPose2(initial)
    noise = gtsam.noiseModel.Isotropic.Sigma(3, ANCHOR)
    factors.add(gtsam.PriorFactorPose2(0, initial.atPose2(0), noise))

    def ours():
        g = fg.Graph()
        pose, move = g.real("pose", 3, over="node"), g.real("move", 3, over="edge")
        g.add(Nonlinear(move, between, pose.at(a), pose.at(b), cov=1.0, angles=2))
        g.add(Normal(pose.at(0), start[0], cov=ANCHOR**2))
        belief = fg.infer(g, {"move": moves}, schedules.GaussNewton(guess={"pose": start}))["pose"]
        return belief.mean.values, belief.cov.values

    def theirs():
        found = gtsam.LevenbergMarquardtOptimizer(factors, initial).optimize()
        marginals = gtsam.Marginals(factors, found)
        return found, [marginals.marginalCovariance(i) for i in range(len(start))]

    def agree(own, other):
        """GTSAM stops sooner, measures residuals along arcs, and turns covariances with poses."""
        (mean, cov), poses = own, gtsam.utilities.extractPose2(other[0])
        values = gtsam.Values()
        for i, pose in enumerate(mean):
            values.insert(i, gtsam.Pose2(*pose))
        assert_allclose(factors.error(values), factors.error(other[0]), rtol=1e-3)
        turn = np.zeros(cov.shape)
        c, s = np.cos(poses[:, 2]), np.sin(poses[:, 2])
        turn[:, 0, 0], turn[:, 0, 1], turn[:, 1, 0], turn[:, 1, 1], turn[:, 2, 2] = c, -s, s, c, 1
        right = turn @ np.array(other[1]) @ turn.mT
        sd = np.sqrt(np.diagonal(right, 0, 1, 2))
        assert abs((cov - right) / sd[:, None] / sd[..., None]).max() < 0.02
        assert abs((mean - poses)[:, :2] / sd[:, :2]).max() < 0.02

    return Contest(ours, {"GTSAM": theirs}, agree)


ROWS = [Row("Pose graph w10000, solved, with all covariances", 2, manhattan)]
