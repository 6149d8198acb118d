"""The experiments of the KENDO paper. Inputs are in the unit cube, and objectives are maximised."""
