"""The labels that may be released, for a classifier or for synthetic text."""

from leakgauge.errors import LeakgaugeError
from leakgauge.methods.design import Design
from leakgauge.methods.synthesis import queries
from leakgauge.options import Run
from leakgauge.privacy.census import Census
from leakgauge.privacy.noised import Noised
from leakgauge.session.private import Charge, PrivateSession


def check_labels_possible(
    session: PrivateSession, options: Run, charge: Charge[Design], counts: Census
) -> None:
    """Before the charge, as far as the census can tell."""
    design, labels = charge.plan, charge.plan.guarantee.labels
    too_few = labels and labels.threshold and counts.units * (1 - design.holdout) < 2 * labels.threshold
    if too_few and not session.has_paid(charge):
        raise _too_rare(options, design)


def chosen_labels(
    session: PrivateSession, options: Run, charge: Charge[Design], design: Design
) -> Noised[dict[str, float]]:
    """With their noised counts."""
    labels = session.spend(queries.labels(charge, options.labels))
    if len(labels.value) < 1 + options.classifies:
        raise _too_rare(options, design)
    return labels


def _too_rare(options: Run, design: Design) -> LeakgaugeError:
    assert design.guarantee.labels
    return LeakgaugeError(
        f"{'fewer than two labels are' if options.classifies else 'no label is'} common enough to be "
        "selected "
        "privately, which takes about "
        f"{(design.guarantee.labels.threshold or 0) / (1 - design.holdout):,.0f} "
        f"{options.unit}s each; if the labels are no secret, list them with --labels"
    )
