"""Running users' functions inside compiled programs, with the answers that plain Python gives.

Rules call them only through `auditing.Function`, which traces them (`attempts`, `substitution`,
`branching`), checks samples of the compiled calls against the plain code (`call_sites`), and
otherwise calls them back (`callbacks`). `pinning` holds them to their state at one moment, by a
pickle of all that they read (`pickling`, `watching`).
"""
