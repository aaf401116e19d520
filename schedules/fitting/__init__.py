"""Point estimates of parameters, their errors, and the gradient of the evidence.

`expectation` gets each factor's statistics from a schedule, `sources` and `chunked` sum them over
the data, and `terms` turns them into a gradient. `likelihood` gives that in a `chart` of the
parameters, and `metric` gives the EM step. `ascent` climbs by both, `restarts` tries that from
several starts, and `uncertainty` measures the curvature at the top. `fit` is the call.
"""
