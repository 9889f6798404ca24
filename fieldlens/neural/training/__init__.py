"""Losses, learning-rate schedules and the training loop."""
