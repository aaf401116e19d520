"""Iterative LQR with bounds: a local optimum along a path.

`iterated` has the backward pass, `line_search` the forward one, and `restarts` the first guesses.
`bounds`, `interior_point` and `barrier_schedule` keep the path within its constraints and limits.
"""
