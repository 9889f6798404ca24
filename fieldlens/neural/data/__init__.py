"""Simulated training data and their preprocessing."""
