"""Iterative LQR with bounds: a local optimum along a path.

`iterated` has the passes and `restarts` the attempts. `bounds`, `interior_point` and
`barrier_schedule` keep the path within its constraints and limits.
"""
