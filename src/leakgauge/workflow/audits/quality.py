"""Whether synthetic text still reads as text, by models that had no part in writing it."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate, takewhile
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from leakgauge.auditing.text.echo import Embed
from leakgauge.auditing.text.utility import Loss
from leakgauge.errors import LeakgaugeError
from leakgauge.models.base import open_base
from leakgauge.models.encode import encode
from leakgauge.models.load import choose_device, load_base
from leakgauge.models.score import score
from leakgauge.options import ENCODER, MODEL, Synthesis
from leakgauge.workflow.audits.text_tools import Tools, open_tools

# The second of each stands in if the user chose the first for the writing.
READERS, ENCODERS = ("distilbert/distilgpt2", MODEL), ("intfloat/e5-small-v2", ENCODER)
_TOKENS_READ, _TOKENS_A_TEXT = 5000, 128


def outside_encoder(tools: Tools, options: Synthesis) -> tuple[Embed | None, str | None]:
    """With its name. Offline, the steering's own encoder is all that there is."""
    name = next(each for each in ENCODERS if each != (options.encoder or ENCODER))
    with suppress(LeakgaugeError):
        if tools.embed:
            own = options.model_copy(update={"encoder": _located(name, options)})
            return open_tools(tools.folder, own, True).embed, name
    return tools.embed, None


def outside_loss(options: Synthesis) -> Loss | None:
    """None offline."""
    name = next(each for each in READERS if each.rpartition("/")[2] != options.model.rpartition("/")[2])
    try:
        base = open_base(_located(name, options))
        model = load_base(base, choose_device(options.device))
    except LeakgaugeError:
        return None

    def loss(texts: Sequence[str]) -> float:
        examples = encode(texts[:_TOKENS_READ], base.tokenizer, base.fitted(_TOKENS_A_TEXT))
        read = takewhile(lambda total: total <= _TOKENS_READ, accumulate(len(each.ids) for each in examples))
        return -float(score(model, examples[: len(list(read))], "reading for fluency").log_prob.mean())

    return loss


def _located(name: str, options: Synthesis) -> str:
    """Whoever gives the model as a folder may have no network, so then only what is on the disk is used."""
    if not Path(options.model).is_dir():
        return name
    if not isinstance(config := try_to_load_from_cache(name, "config.json"), str):
        raise LeakgaugeError(f"{name} has not been downloaded")
    return str(Path(config).parent)
