from typing import Any

from leakgauge.commands.config import resolve
from leakgauge.errors import UsageError
from leakgauge.options import Options, option
from leakgauge.privacy import accounting
from leakgauge.privacy.plan import Event
from leakgauge.reporting.results import AccountResult

ARGUMENTS = ()


class CommandOptions(Options):
    sampling_rate: float = option(..., "each record's chance of being in a step")
    steps: int = option(..., "steps of training")
    delta: float = option(..., "the chance that epsilon does not hold")
    noise_multiplier: float | None = option(None, "find epsilon for this noise")
    epsilon: float | None = option(None, "find the least noise for this epsilon")
    group_size: int = option(1, "records protected together")


def account(**keywords: Any) -> AccountResult:
    """Give `noise_multiplier` to learn epsilon, or `epsilon` to learn the least noise that meets it."""
    options = resolve(CommandOptions, keywords)
    noise, rate, delta = options.noise_multiplier, options.sampling_rate, options.delta
    if options.epsilon is not None and noise is None:
        noise = accounting.calibrate(options.epsilon, delta, rate, options.steps, options.group_size)
    elif options.epsilon is not None or noise is None:
        raise UsageError("give exactly one of --noise-multiplier and --epsilon")
    event = Event(rate, noise, options.steps, options.group_size)
    proved, generic = accounting.proved_bounds([event], delta), accounting.generic_group_epsilon(event, delta)
    return AccountResult(**vars(proved), **vars(event), generic_epsilon=generic)
