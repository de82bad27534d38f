"""Source weights from the multi-kernel maximum mean discrepancy (MK-MMD)."""

import numpy as np
from scipy.spatial.distance import pdist, squareform

from macs_core.errors import require
from macs_core.types import Array

BANDWIDTHS = (0.25, 0.5, 1.0, 2.0, 4.0)
"""As multiples of the median distance, so that they need no tuning to a network's scale."""
PUBLISHED_TEMPERATURE = 0.01
"""The λ of the paper's own code."""


def squared_mmd(a: Array, b: Array) -> float:
    """mean k(a, a') + mean k(b, b') − 2 mean k(a, b), over distinct rows, for a mean of RBFs k."""
    distances = pdist(np.vstack([a, b]), "sqeuclidean")
    median = np.median(distances[distances > 0]) if distances.any() else 1.0
    kernel = squareform(np.mean([np.exp(-distances / (2 * median * s**2)) for s in BANDWIDTHS], 0))
    n, m = len(a), len(b)
    within = kernel[:n, :n].sum() / (n * (n - 1)) + kernel[n:, n:].sum() / (m * (m - 1))
    return max(0.0, float(within - 2 * kernel[:n, n:].mean()))


def solve_weights(distances: Array, temperature: float, caps: Array) -> Array:
    """Minimise Σ αᵢdᵢ + λ Σ αᵢ log αᵢ over 0 ≤ α ≤ caps with Σ αᵢ = 1."""
    import cvxpy as cp

    require(caps.sum() >= 1 - 1e-9, f"The usable sources' caps add up to {caps.sum():g}, not 1.")
    free = caps > 0
    alpha = cp.Variable(int(free.sum()), nonneg=True)
    # The same problem divided by λ, which keeps it well scaled for the solver.
    cost = (distances[free] - distances[free].min()) / max(temperature, 1e-6)
    objective = cp.Minimize(cost @ alpha - cp.sum(cp.entr(alpha)))
    cp.Problem(objective, [cp.sum(alpha) == 1, alpha <= caps[free]]).solve(cp.CLARABEL)
    weights = np.zeros(len(caps))
    weights[free] = np.clip(np.asarray(alpha.value), 0, caps[free])
    return weights / float(weights.sum())
