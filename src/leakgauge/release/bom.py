"""The release as a CycloneDX 1.6 machine-learning bill of materials."""

from collections.abc import Mapping
from typing import Any

from leakgauge.privacy.guarantee import round_up
from leakgauge.release.evidence import Evidence


def bill_of_materials(evidence: Evidence, files: Mapping[str, str]) -> dict[str, Any]:
    """`files` holds the digests of the model's files, or of the text."""
    made, policy = evidence.implementation, evidence.specification.policy
    parts = [
        {"type": "file", "name": name, "hashes": [{"alg": "SHA-256", "content": digest}]}
        for name, digest in sorted(files.items())
    ]
    base = {"type": "machine-learning-model", "name": made.base_model, "version": made.revision}
    model = {
        "type": "machine-learning-model",
        "bom-ref": "model",
        "name": "Differentially private "
        + (
            "classifier"
            if policy.product == "classifier"
            else "language model"
            if made.trainings
            else "text generator"
        ),
        "pedigree": {"ancestors": [base]},
        "modelCard": _card(evidence),
    }
    if policy.product != "synthetic text":
        product = model | {"components": parts}
    else:  # the generator is not released, but the text descends from it
        product = {
            "type": "data",
            "name": "Synthetic text",
            "pedigree": {"ancestors": [model]},
            "components": parts,
        }
    references = {"model-card": "README.md", "evidence": "report.json"}
    tools = [{"type": "library", "name": name, "version": version} for name, version in made.versions.items()]
    return {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "version": 1,
        "metadata": {"tools": {"components": tools}},
        "components": [product],
        "externalReferences": [{"type": kind, "url": name} for kind, name in references.items()],
    }


def properties(evidence: Evidence) -> dict[str, str]:
    guarantee, rung = evidence.guarantee, evidence.dissemination.released_rung or 0
    facts: dict[str, object] = {
        "verdict": evidence.verdict,
        "epsilon": round_up(guarantee.epsilon),
        "delta": guarantee.delta,
        "unit": guarantee.unit,
    }
    for own in guarantee.rungs[rung:][:1]:
        facts |= {"model-epsilon": own.proved.epsilon, "noise-multiplier": own.plan.noise_multiplier}
        facts |= {"sampling-rate": own.plan.sampling_rate, "steps": own.plan.steps}
    facts["policy-digest"] = evidence.specification.digest
    return {f"leakgauge:{name}": str(value) for name, value in facts.items()}


def _card(evidence: Evidence) -> dict[str, Any]:
    policy, judged = evidence.specification.policy, evidence.evaluation.gates
    rung = evidence.dissemination.released_rung or 0
    gauges = (
        {"membership advantage": judged[rung].advantage, "held-out gain": judged[rung].gain} if judged else {}
    )
    metrics = [
        {
            "type": f"{name} (noised)",
            "value": f"{estimate.value:.4f}",
            "confidenceInterval": {"lowerBound": f"{estimate.low:.4f}", "upperBound": f"{estimate.high:.4f}"},
        }
        for name, estimate in gauges.items()
    ]
    data = {"type": "dataset", "name": "Private training text", "classification": "confidential"}
    return {
        "modelParameters": {
            "approach": {"type": "supervised" if policy.product == "classifier" else "self-supervised"},
            "task": "text-classification" if policy.product == "classifier" else "text-generation",
            "datasets": [data | ({"description": policy.data_origin} if policy.data_origin else {})],
        },
        "quantitativeAnalysis": {"performanceMetrics": metrics},
        "considerations": {
            "users": list(filter(None, [policy.recipients])),
            "useCases": list(filter(None, [policy.purpose])),
            "technicalLimitations": [f"Not tested: {line}" for line in evidence.evaluation.not_tested],
        },
        "properties": [{"name": name, "value": value} for name, value in properties(evidence).items()],
    }
