"""Limit the threads of NumPy's and SciPy's BLAS, as `isolate_torch` does torch's."""

from __future__ import annotations

from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import scipy.linalg  # noqa: F401  # loads SciPy's BLAS before the libraries are listed
from threadpoolctl import ThreadpoolController


@cache
def _find_blas_libraries() -> Any:
    return ThreadpoolController().select(user_api="blas")


def limit_blas_threads() -> AbstractContextManager[Any]:
    """Return a context in which BLAS uses one thread."""
    return _find_blas_libraries().limit(limits=1)
