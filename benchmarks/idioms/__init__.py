"""Functions as users write them, for `compile_idioms.py`."""
