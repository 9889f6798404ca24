"""The schema of ``analysis.toml`` and its loader."""
