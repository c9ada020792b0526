"""A Rényi filter (Feldman and Zrnic 2021): runs add up at one order that was fixed before the first of them.

Unlike privacy loss distributions, that holds when each run is chosen after seeing the earlier ones.
"""

import math
from collections.abc import Iterable

import dp_accounting
import numpy as np

from leakgauge.privacy import accounting
from leakgauge.privacy.plan import Event


def order_for(epsilon: float, delta: float) -> float:
    """The order at which the most Gaussian readings fit into this budget."""
    orders = (1 + np.geomspace(0.25, 255, 200)).round(2).tolist()
    return float(max(orders, key=lambda order: (epsilon - epsilon_of(0, order, delta)) / order))


def divergence(events: Iterable[Event], order: float) -> float | None:
    """None if there is no curve: for a group of records under sampling."""
    accountant = dp_accounting.rdp.RdpAccountant([order])
    for event in events:
        if event.group_size > 1:
            return None
        gaussian = dp_accounting.GaussianDpEvent(event.noise_multiplier)
        accountant.compose(dp_accounting.PoissonSampledDpEvent(event.sampling_rate, gaussian), event.steps)
    return float(value) if math.isfinite(value := accountant.rdp[0]) else None


def gaussian_divergence(epsilon: float, delta: float, order: float) -> float:
    """Of one Gaussian reading at this cost. It stands in for a run that has no plan yet."""
    return order / (2 * accounting.gaussian_noise(epsilon, delta) ** 2)


def epsilon_of(total: float, order: float, delta: float) -> float:
    """Balle et al. 2020, theorem 21."""
    return total + math.log1p(-1 / order) - math.log(delta * order) / (order - 1)
