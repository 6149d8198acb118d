"""Analysis of a finished or running experiment, as tables, figures and one HTML page."""
