"""The ensemble and its acquisition functions behind BoTorch's interfaces.

Shapes: `n` training points, `q` query points, `d` inputs, `K` outputs, `...` batch dimensions.
"""

from kendo_tune.botorch_adapter.acquisition import KendoAL, KendoBO
from kendo_tune.botorch_adapter.ensemble_gp import EnsembleGP

__all__ = ["EnsembleGP", "KendoAL", "KendoBO"]
