"""Exact figures reach the screen and `report_to`. Any other callback could steer the training by them."""

from typing import Any

from transformers.trainer_callback import CallbackHandler

_COVERED = ("epoch", "step", "learning_rate", "grad_norm", "epsilon")  # they follow from the noised steps
_REPORTERS = ("transformers.integrations.", "transformers.utils.notebook.")
_PRINTERS = ("ProgressCallback", "PrinterCallback")


class DiscreetHandler(CallbackHandler):  # type: ignore[misc]
    callbacks: list[Any]

    def call_event(self, event: str, args: Any, state: Any, control: Any, **given: Any) -> Any:
        if "logs" in given and state.log_history:
            state.log_history[-1] = _covered(state.log_history[-1])
        withheld = given | {name: _covered(given[name]) for name in ("logs", "metrics") if name in given}
        everyone = self.callbacks
        try:
            for callback in everyone:
                self.callbacks = [callback]
                control = super().call_event(
                    event, args, state, control, **given if _reports(callback) else withheld
                )
        finally:
            self.callbacks = everyone
        return control


def _covered(figures: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in figures.items() if name in _COVERED}


def _reports(callback: object) -> bool:
    name = f"{type(callback).__module__}.{type(callback).__name__}"
    return name.startswith(_REPORTERS) or name.removeprefix("transformers.trainer_callback.") in _PRINTERS
