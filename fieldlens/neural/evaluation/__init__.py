"""Metrics of networks, and their comparison with other estimators."""
