"""From a graph and a call's arguments to an optimal control problem.

`stage` finds the state and the factors between one decision and the next, and `problem` adds the
horizon, data and limits. `initial_state` and `prior` give the start, and `sensors` what is read.
"""
