"""Variational message passing, for graphs with random parameters.

`parameters` finds each one's prior and readers. `expected_factors` replaces the readers by their
variational messages, `blocks` runs chain passes over what is left, and `binding` sweeps between the
two. `starts` begins the sweeps, `deletion` drops spare components, and `acceleration` extrapolates
sweeps that are slow. `online` has the schedules that learn in a stream.
"""
