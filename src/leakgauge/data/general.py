"""Ordinary English on many subjects, to show whether tuning has damaged the model."""

from importlib.resources import files


def general_text() -> list[str]:
    return files(__package__).joinpath("general.txt").read_text(encoding="utf-8").strip().split("\n\n")
