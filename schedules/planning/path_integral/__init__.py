"""Control as inference: the `graph` whose posterior is the optimal paths, and `cost_factors`."""
