"""Runs programs of array rules, a message at a time in NumPy or compiled. It knows no probability.

`program` is the data that a schedule binds to; `interpreter` and `native` are its two executors,
and `runner` chooses between them. Rules are plain NumPy, plus `control` and `linalg`. To compile
them, `recording` runs them on the stand-ins of `tracing`, unless the `catalogue` already knows the
kernel. Users' functions pass through `user_code`.
"""
