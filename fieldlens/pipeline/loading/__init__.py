"""Builds a survey, its data and its posterior from a configuration."""
