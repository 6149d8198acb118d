"""Statistical models of a trial history."""
