"""Faults in user-level privacy that more than one test must catch."""

from leakgauge.privacy.mechanism import Mechanism


def clip_each_record(monkeypatch):
    real = Mechanism._draw
    monkeypatch.setattr(Mechanism, "_draw", lambda self: [[r] for draw in real(self) for r in draw])


def ignore_the_cap(monkeypatch):
    real = Mechanism.__init__
    monkeypatch.setattr(
        Mechanism, "__init__", lambda self, plan, sizes, *rest: real(self, plan, [1] * sum(sizes), *rest)
    )
