"""The arithmetic of each kind of factor: tables, linear Gaussians, and moment matching."""
