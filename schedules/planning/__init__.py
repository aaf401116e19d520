"""Choosing inputs that minimise a graph's costs.

`formulation` turns a graph and a call into an optimal control problem, and `bellman` holds one
backward step of it. Four kinds of planner stand on those and on `base`: `dynamic_programming`
(with `value_iteration` for large tables), `ilqr`, `hidden_state` and `path_integral`. `policy` is
the result, and `closed_loop` finds what it will cost.
"""
