"""Estimates of states and dynamics from recordings, and their refinement by least squares."""
