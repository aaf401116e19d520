"""The moments of a Gaussian times a factor, by points that adapt to the factor's shape.

`adaptive` searches for one hump of any density, and `peaks` adds narrow ones. `scalar` and `gates`
do with fewer points, since they know the factor. `outliers` prepares `scalar` for heavy tails.
"""
