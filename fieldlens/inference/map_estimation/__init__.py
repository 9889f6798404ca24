"""Joint and marginal maximum a posteriori (MAP) estimates."""
