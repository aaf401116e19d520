"""The mode of a graph of Gaussian and nonlinear factors, by Gauss-Newton steps on a junction tree.

`tangents` turns each factor into rows of equations about a point, and `plan` eliminates those to
give a step. `search` and `trust_region` decide how far to go, from a point that `start` finds. At
the mode, the same rows give Laplace's approximation. `horizon` does all this on a `window` of a
stream's latest steps. `propagation` iterates on the same tree with moments in place of derivatives.
"""
