"""Loopy belief propagation and expectation propagation, on any graph.

All beliefs lie in one long array of natural parameters (`clusters`), so that multiplying messages
is adding them. The `network` groups factors of one form under one of the `rules`. `blocks` makes a
rule group's sends, `orders` and `residual` put them in loops, `acceleration` hastens those, and
`results` reads the finished run. `edge_sends` makes a send for each single edge from the same
rules, which `sum_product` puts in order; `edges` finds an edge by the user's names, and
`inspection` reads its message.

A *cluster* is the variables that share a belief, and a factor has a *port* for each that it reads.
A *cavity* is a belief divided by the factor's own last message. A rule works on many factors at
once, one to a *lane*: the last axis of its arrays. Its *numbers* are the factors' tables or
coefficients, with any data worked in.
"""
