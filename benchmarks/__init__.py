"""Benchmarks of kendo-tune; docs/benchmarks.md lists the commands and their results."""
