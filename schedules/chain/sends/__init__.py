"""The sends within one slice of a chain.

`work` starts a slice, and `forward`, `backward` and `traceback` finish it. `rules` has the
arithmetic that belongs to no one factor.
"""
