"""Trial data, without models."""
