"""One step of Bellman's recursion, which every planner shares.

`rules` holds the arithmetic, `transition` turns it into sends and `families` labels their messages.
`stage_model` is the same step as NumPy arrays, and `infinite_horizon` finds its fixed point.
"""
