"""The commands under ``fieldlens neural``, one per module."""
