"""Acquisition functions of fitted ensembles, on tensors. `kendo_tune.gp` defines the symbols."""
