"""`account`: the price of DP-SGD settings, or the noise that meets a target."""

from leakgauge.errors import UsageError
from leakgauge.privacy import accounting
from leakgauge.privacy.plan import Event
from leakgauge.reporting.results import AccountResult


def account(
    *,
    sampling_rate: float,
    steps: int,
    delta: float,
    noise_multiplier: float | None = None,
    epsilon: float | None = None,
    group_size: int = 1,
) -> AccountResult:
    """Give `noise_multiplier` to learn epsilon, or `epsilon` to learn the least noise that meets it."""
    if epsilon is not None and noise_multiplier is None:
        noise_multiplier = accounting.calibrate(epsilon, delta, sampling_rate, steps, group_size)
    elif epsilon is not None or noise_multiplier is None:
        raise UsageError("give exactly one of --noise-multiplier and --epsilon")
    event = Event(sampling_rate, noise_multiplier, steps, group_size)
    proved, generic = accounting.proved_bounds([event], delta), accounting.generic_group_epsilon(event, delta)
    return AccountResult(**vars(proved), **vars(event), generic_epsilon=generic)
