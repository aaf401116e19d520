"""Recording what a rule does, by calling it on arrays of which only the shapes are known.

`trace` has the recorded operations, `traced` the array that stands in for NumPy's, and `functions`
a version of each supported NumPy or SciPy function in terms of those operations.
"""
