"""HTML reports, quality checks and terminal output."""
