"""The run directory and the files written into it."""
