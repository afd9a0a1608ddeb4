"""Rates that transfer: each weight's step is scaled so that every size learns like the tiny one.

In width, a step changes a layer's output equally at any size (muP; Yang et al., 2022). In depth,
the branches, which start at zero, share a fixed change to the residual stream.
"""

from longchar.models.config import ModelConfig
from longchar.models.weights import Declaration, Path

_TINY = ModelConfig()


def rate_factor(model: ModelConfig, optimizer: str, path: Path, weight: Declaration) -> float:
    """It is 1 for every weight of the tiny preset."""
    if optimizer == "adafactor":
        return 1.0  # Its steps already follow the size of the weights.
    if weight.role not in ("matrix", "output", "other"):
        return 1.0  # Tables, norms and biases sum over nothing that grows.
    # Adam's step on a matrix has a spectral norm that grows as the width, and Muon's as its root.
    is_orthogonalized = optimizer == "muon" and weight.role == "matrix"
    factor = (_TINY.width / model.width) ** (0.5 if is_orthogonalized else 1.0)
    if weight.is_stacked and weight.axes[-1] == "width":
        layers = "decoder_layers" if path[0] == "decoder" else "encoder_layers"
        factor *= getattr(_TINY, layers) / getattr(model, layers)
    return factor
