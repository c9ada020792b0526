"""Putting the evidence together: the policy, what it leaves untested, and the standards that it bears on."""

from collections.abc import Sequence
from importlib.resources import files

import yaml

from leakgauge.auditing.findings import CanaryFindings, PositiveControl
from leakgauge.auditing.gates import Gates
from leakgauge.privacy.budget import Guarantee
from leakgauge.reporting.evidence import (
    Dissemination,
    Evaluation,
    Evidence,
    Implementation,
    Outcome,
    Policy,
    Product,
    Provision,
    Specification,
    Standard,
    Training,
)
from leakgauge.settings import Settings
from leakgauge.training.recipe import TrainingLog

DECLARED = ("purpose", "recipients", "legal_basis", "data_origin")
_NEVER_TESTED = (
    "Attribute inference and model inversion",
    "Leaks through the system that serves the release, such as logs or retrieved documents",
    "What the base model already knew",
    "Usefulness and fairness for subgroups",
    "Poisoning, evasion and the base model's safeguards",
    "Side channels during training, such as timing",
)
_ATTACKS = {
    "membership": "Membership inference",
    "canaries": "The training's own noise, by canaries",
    "recitation": "Recitation of training text",
    "extraction": "Extraction from free samples, and of identifiers",
}
_TEXT_ATTACKS = {
    "text": "Membership and copies in the synthetic text",
    "fine_tuned": "A model tuned on the synthetic text",
    "echo": "Canaries' echoes in synthetic text",
}
ATTACKS = _ATTACKS | _TEXT_ATTACKS


def policy_of(settings: Settings, product: Product, gated: bool) -> Policy:
    text = product == "synthetic text"
    planned = {
        "extraction": settings.probes > 0,
        "text": text,
        "fine_tuned": settings.fine_tune_attack,
        "echo": settings.echo,
    }
    return Policy(
        product,
        settings.purpose,
        settings.recipients,
        settings.legal_basis,
        settings.data_origin,
        settings.unit,
        settings.epsilon if "epsilon" in settings.model_fields_set or not settings.ladder else None,
        settings.ladder,
        settings.delta,
        settings.budget,
        settings.public_count,
        settings.max_advantage if gated else None,
        settings.min_gain if gated else None,
        tuple(name for name in ATTACKS if gated and planned.get(name, True)),
    )


def implementation(
    name: str, revision: str, logs: Sequence[TrainingLog], versions: dict[str, str]
) -> Implementation:
    """Without the logs' speeds, which tell of the records' lengths."""
    trainings = tuple(Training(log.recipe, log.self_check, log.device) for log in logs)
    return Implementation(name, revision, trainings, versions)


def assemble(
    verdict: Outcome,
    summary: tuple[str, ...],
    guarantee: Guarantee,
    specification: Specification,
    made: Implementation,
    chosen: int | None = None,
    judged: Sequence[Gates] = (),
    control: PositiveControl | None = None,
    canaries: CanaryFindings | None = None,
) -> Evidence:
    policy = specification.policy
    possible = ATTACKS if policy.product == "synthetic text" else _ATTACKS
    skipped = [words for name, words in possible.items() if name not in policy.attacks]
    computed = {"guarantee", *["implementation"] * bool(made.trainings), *(policy.attacks if judged else ())}
    computed |= {"gates"} if judged else set()
    computed |= {"release"} if chosen is not None else set()
    late = not specification.stored_before_training or any(c.after_training for c in specification.changes)
    computed |= set() if late or policy.max_advantage is None else {"thresholds"}
    declared = {name for name in DECLARED if getattr(policy, name)}
    evaluation = Evaluation(tuple(judged), control, canaries, (*skipped, *_NEVER_TESTED))
    standards = _standards(computed, declared)
    return Evidence(
        verdict, summary, guarantee, specification, made, evaluation, Dissemination(chosen), standards
    )


def _standards(computed: set[str], declared: set[str]) -> tuple[Standard, ...]:
    mapping = yaml.safe_load(files("leakgauge.reporting").joinpath("standards.yaml").read_bytes())

    def provision(reference: str, asks: str, needs: str) -> Provision:
        words = mapping["evidence"][needs]
        if needs in computed or needs in declared:
            return Provision(reference, asks, words, "computed" if needs in computed else "declared")
        return Provision(reference, asks, "" if needs != "none" else words, "not assessed")

    return tuple(
        Standard(s["name"], s["edition"], s["checked"], tuple(provision(*row) for row in s["provisions"]))
        for s in mapping["standards"]
    )
