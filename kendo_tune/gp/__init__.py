"""Gaussian processes and their ensemble, on tensors.

All tensors are float64, and all outputs are maximised. Symbols in shapes:

    n   observations            D   input columns
    q   query points            M   ensemble members, one per kernel
    S   posterior sample paths  F   random Fourier features
    K   objectives              B   trend features

θ (`theta`) is a GP's hyperparameter vector: log(lengthscales, output scale, noise variance).
In formulas, K = L Lᵀ is the covariance of the observations, noise included.
Equation numbers refer to KENDO (Zhang, Xiang, Lu, Polyzos and Javidi, arXiv:2608.24721).
Random numbers come from NumPy generators, so that results do not depend on the device.
"""
