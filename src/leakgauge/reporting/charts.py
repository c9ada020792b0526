"""The report's figures, as inline SVG."""

import io
import math
from collections.abc import Callable, Mapping, Sequence

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from leakgauge.auditing.statistics import AttackResult
from leakgauge.privacy import accounting
from leakgauge.privacy.guarantee import Rung, epsilon_after
from leakgauge.privacy.plan import Event, Plan
from leakgauge.reporting.run_results import RunResult
from leakgauge.reporting.wording import ATTACK_NAMES
from leakgauge.training.sampling import Comparison

_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")  # safe for colour blindness
_NAMED_CURVES = 4


def _svg(name: str, size: tuple[float, float], draw: Callable[[Axes], None]) -> str:
    # The salt keeps element ids apart between figures, and the same from one build to the next.
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": name, "font.size": 10}):
        figure = Figure(size, layout="constrained")
        axes = figure.add_subplot()
        axes.spines[["top", "right"]].set_visible(False)
        draw(axes)
        buffer = io.StringIO()
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return "<svg" + buffer.getvalue().partition("<svg")[2]


def tradeoff(result: RunResult) -> str:
    base = result.base
    assert base and base.perplexity
    edge = base.perplexity.value

    def draw(axes: Axes) -> None:
        private, limit = result.private_trials, result.settings["max_advantage"]
        axes.plot(
            [t.advantage.value for t in private],
            [t.perplexity.value for t in private if t.perplexity],
            color="#999",
            lw=1,
        )
        styles = [("#555", "s")] + [("#b3261e", "D")] * bool(result.baseline)
        styles += [(_COLOURS[i % len(_COLOURS)], "o") for i in range(len(private))]
        for trial, (colour, marker) in zip((base, *result.trials), styles, strict=True):
            x, y = trial.advantage, trial.perplexity
            assert y
            axes.errorbar(
                x.value,
                y.value,
                xerr=[[x.value - x.low], [x.high - x.value]],
                yerr=[[y.value - y.low], [y.high - y.value]],
                fmt=marker,
                color=colour,
                elinewidth=1,
                label=trial.name,
            )
        axes.set_xlim(0, max(axes.get_xlim()[1], min(limit * 1.5, 1)))
        bottom, top = axes.get_ylim()
        axes.fill_between(
            [0, limit], bottom, edge, color="#1a7f37", alpha=0.12, lw=0, label="acceptable zone"
        )
        axes.set(ylim=(bottom, top), xlabel="Membership advantage (lower is more private)")
        axes.set_ylabel("Held-out perplexity (lower is more useful)")
        axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))

    return _svg("tradeoff", (7.5, 3.8), draw)


def training(name: str, losses: Sequence[float | None], rung: Rung) -> str:
    """`losses` are the last steps', since a resumed training has no record of the earlier ones."""

    def draw(axes: Axes) -> None:
        total, right = rung.plan.steps, axes.twinx()
        steps, values = np.arange(total - len(losses), total) + 1, np.array(losses, np.float64)
        parts = np.array_split(np.flatnonzero(np.isfinite(values)), min(int(np.isfinite(values).sum()), 200))
        axes.plot(
            [steps[part].mean() for part in parts], [values[part].mean() for part in parts], color=_COLOURS[0]
        )
        part = math.ceil(total / 16)
        marks = [*range(part, total, 2 * part), total]
        right.plot(
            [0, *marks], [0, *(epsilon_after(rung, step) for step in marks)], color=_COLOURS[5], ls="--"
        )
        axes.set_xlabel("Step")
        axes.set_ylabel("Loss on the step's records", color=_COLOURS[0])
        right.set_ylabel("Epsilon spent (dashed)", color=_COLOURS[5])
        right.set_ylim(bottom=0)
        right.spines["top"].set_visible(False)

    return _svg(f"training {name}", (7.5, 2.8), draw)


def noise_by_cap(comparison: Comparison, chosen: Plan) -> str:
    def draw(axes: Axes) -> None:
        for method, colour in zip(("els", "uls"), _COLOURS, strict=False):
            noises = {
                c.sampling.cap: c.predicted_noise for c in comparison.sweep if c.sampling.method == method
            }
            axes.plot(list(noises), list(noises.values()), "o-", color=colour, ms=4, label=method.upper())
            if method == chosen.method:
                axes.plot(
                    chosen.cap, noises[chosen.cap], "o", ms=12, mfc="none", color="black", label="chosen"
                )
        axes.set(xscale="log", ylim=(0, axes.get_ylim()[1] * 1.05), ylabel="Predicted noise")
        axes.set_xlabel("Cap on a user's records")
        axes.set_xticks(list(noises), map(str, noises))
        axes.minorticks_off()
        axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))

    return _svg("caps", (7.5, 2.8), draw)


def roc(title: str, attacks: Mapping[str, AttackResult], event: Event | None, non_members: int) -> str:
    def draw(axes: Axes) -> None:
        least = min(1 / non_members, 0.01)
        rates = np.geomspace(least, 1, 60).tolist()
        axes.plot(rates, rates, color="#999", lw=1, ls=":", label="chance")
        if event:
            ceiling = accounting.tpr_ceiling([event], rates)
            axes.plot(rates, ceiling, color="black", ls="--", lw=1.3, label="proved ceiling")
            axes.fill_between(rates, ceiling, 1, color="black", alpha=0.06, lw=0)
        for rank, name in enumerate(sorted(attacks, key=lambda name: -attacks[name].auc.value)):
            # Tied scores leave a gap, which is straight on linear axes but not on these.
            true = np.interp(rates, *np.array([(0, 0), *attacks[name].roc]).T)
            if rank < _NAMED_CURVES:
                axes.plot(rates, true, color=_COLOURS[rank], lw=1.3, label=ATTACK_NAMES[name])
            else:
                axes.plot(
                    rates,
                    true,
                    color="#ccc",
                    lw=0.8,
                    zorder=1,
                    label="other attacks" * (rank == _NAMED_CURVES),
                )
        axes.set(xscale="log", yscale="log", xlim=(least, 1), ylim=(least, 1), title=title)
        axes.set(xlabel="False positive rate", ylabel="True positive rate")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(FuncFormatter(lambda rate, _: f"{100 * rate:g}%"))
        axes.minorticks_off()
        axes.legend(frameon=False, fontsize=8, loc="lower right")

    return _svg(title, (4.2, 3.9), draw)
