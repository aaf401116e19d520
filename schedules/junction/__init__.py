"""Junction trees: exact inference on graphs of any shape.

Real variables are eliminated first, in `gaussian` cliques, which have an axis for each discrete
variable that they depend on (a *mode*). Each tree of those cliques leaves a table over its modes,
which joins the factors' tables as the `leaves` of a discrete `tree`. Beliefs then flow back through
both. A `plan` holds the three for one pattern of evidence.

Variables are numbered as in `factorgraph.layout.flat`: a *site* is one variable at one step and
plate member, and a *cell* is one of a site's states or components.
"""
