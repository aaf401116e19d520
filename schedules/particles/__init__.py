"""Filtering by weighted samples, with whatever is conditionally Gaussian kept exact.

`rules` holds the arithmetic and `random` the numbers that it draws. `slices` orders a step's
factors into sends. `binding` runs them along a series, `smoother` goes back over it, and
`recurrence` runs them a step at a time. `schedule` has the options.
"""
