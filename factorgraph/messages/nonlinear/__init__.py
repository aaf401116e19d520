"""Gaussians through what is not linear: functions, flows, thresholds and angles."""
