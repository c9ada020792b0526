"""What the evidence leaves untested, and the standards that it bears on."""

from importlib.resources import files

import yaml

from leakgauge.release.evidence import Provision, Standard

NEVER_TESTED = (
    "Attribute inference and model inversion",
    "Leaks through the system that serves the release, such as logs or retrieved documents",
    "What the base model already knew",
    "Usefulness and fairness for subgroups",
    "Poisoning, evasion and the base model's safeguards",
    "Side channels during training, such as timing",
)


def standards(computed: set[str], declared: set[str]) -> tuple[Standard, ...]:
    mapping = yaml.safe_load(files("leakgauge.release").joinpath("standards.yaml").read_bytes())

    def provision(reference: str, asks: str, needs: str) -> Provision:
        words = mapping["evidence"][needs]
        if needs in computed or needs in declared:
            return Provision(reference, asks, words, "computed" if needs in computed else "declared")
        return Provision(reference, asks, "" if needs != "none" else words, "not assessed")

    return tuple(
        Standard(s["name"], s["edition"], s["checked"], tuple(provision(*row) for row in s["provisions"]))
        for s in mapping["standards"]
    )
