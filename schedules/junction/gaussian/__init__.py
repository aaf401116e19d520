"""The real half of a junction tree: its cliques, their equations, and the passes over them."""
