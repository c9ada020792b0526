"""Every option, declared once for the command line, the YAML file and the Python API."""

import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from leakgauge.errors import LeakgaugeError, UsageError

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
Epsilon = Annotated[float, Field(ge=0.02, le=1000)]
_Declared = Annotated[str, Field(pattern=r"\S", max_length=2000)] | None
_Count = Annotated[int, Field(ge=1)]
_Positive = Annotated[float, Field(gt=0)]


def _option(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    out: Path | None = _option(None, "run folder (default: leakgauge-NAME, after the data file)")
    text: str | None = _option(None, "column that holds the text or the messages")
    prompt: str | None = _option(None, "column that holds the prompt")
    completion: str | None = _option(None, "column that holds the completion")
    user: str | None = _option(
        None, "column that says whose a record is; whole people are then protected", min_length=1
    )
    record_level: bool = _option(False, "protect single records, even if a column looks like a person's id")
    encoding: str | None = _option(None, "encoding of a file that is not Unicode, such as cp1252")
    sheet: str | None = _option(None, "worksheet to read, if a workbook has several", min_length=1)
    no_header: bool = _option(False, "the table's first row is a record; its columns are named 1, 2, 3")
    model: str = _option("HuggingFaceTB/SmolLM2-135M", "Hugging Face name or folder", min_length=1)
    max_length: int = _option(512, "tokens read at once, at most the model's context", ge=2)
    max_chunks: int = _option(8, "chunks of --max-length kept of a longer record", ge=1, le=1024)

    purpose: _Declared = _option(None, "what the release is for; this and the next three are published")
    recipients: _Declared = _option(None, "who gets the release")
    legal_basis: _Declared = _option(None, "on what grounds the data is processed")
    data_origin: _Declared = _option(None, "where the data comes from, and why it was collected")

    epsilon: Epsilon = _option(8.0, "privacy budget of the whole run")
    delta: float = _option(1e-7, "keep it well below 1 / records", ge=1e-11, le=0.01)
    public_count: bool = _option(
        False, "declare the counts of records and users public, so they need no noise"
    )
    dataset: str | None = _option(
        None, "name that joins all versions of this data in the ledger", pattern=r"\S"
    )
    budget: _Positive | None = _option(
        None, "refuse a run that would take the data set's total epsilon past this"
    )
    no_privacy: bool = _option(False, "train without privacy; all of it stays in private/")

    method: Literal["auto", "els", "uls"] = _option(
        "auto", "with --user: sample records (els) or users (uls)"
    )
    records_per_user: _Count | None = _option(
        None, "with --user: the cap (default: by predicted noise, or the median for els)", le=256
    )
    tune: Literal["lora", "full"] = _option("lora", "train adapters or every weight")
    lora_r: int = _option(8, "rank of the adapters", ge=1, le=1024)
    steps: _Count | None = _option(None, "optimizer steps (default: from the data's size)", le=1_000_000)
    batch_size: _Count | None = _option(None, "expected records a step (default: from the data's size)")
    learning_rate: _Positive | None = _option(None, "peak rate (default: from the model and the noise)")
    clip_norm: _Positive | None = _option(None, "bound on each gradient's norm (default: 0.1, less for uls)")
    device: Literal["auto", "cpu", "cuda"] = _option("auto", "where to compute")
    precision: Literal["auto", "fp32", "bf16"] = _option("auto", "of matrix products in training")
    seed: int = _option(0, "for initial weights and ordinary training; never for noise", ge=0, lt=2**63)

    ladder: tuple[Epsilon, ...] | None = _option(
        None,
        "each model's epsilon, such as 8,2,0.5; the total is then their composition",
        min_length=1,
        max_length=12,
    )
    sweep: bool = _option(False, "train every rung and take the best that passes")
    no_baseline: bool = _option(False, "skip the non-private baseline")
    max_advantage: float = _option(0.1, "privacy gate: limit on membership advantage", ge=0.001, le=1)
    min_gain: float = _option(
        0.01, "utility gate: least fall in held-out loss, in nats a token", ge=0, lt=0.5
    )
    holdout: float | None = _option(
        None, "share of records or users held out (default: by size)", ge=0.001, le=0.9
    )
    general_text: Path | None = _option(None, "file of general text on which to measure perplexity")

    identifiers: tuple[str, ...] = _option((), "columns whose values appear in the text, such as name,mrn")
    probes: int = _option(
        32,
        "units a side whose identifiers are attacked; four times as many texts are sampled",
        ge=0,
        le=10_000,
    )
    canary_count: int = _option(1000, "canaries, each included on its own coin", ge=100, le=100_000)
    canary_kind: Literal["auto", "template", "rare", "new", "real", "synthetic", "prefix"] = _option(
        "auto", "the last three are for --echo; auto takes real there, else new for --tune full or rare"
    )
    repeats: int = _option(1, "copies of each included canary (default: 1, or 12 with --echo)", ge=1, le=256)

    label: str | None = _option(None, "column that holds each record's class", min_length=1)
    labels: tuple[str, ...] = _option((), "the classes, declared public (default: selected privately)")
    template: str = _option("{label}:\n", "the prompt that names a class; \\n is a line break")
    count: _Count | None = _option(
        None, "synthetic records to write (default: about as many as there are)", le=10_000_000
    )
    temperature: _Positive = _option(1.0, "of sampling", ge=0.01, le=100)
    top_p: _Positive = _option(0.95, "sample from the likeliest tokens that hold this share", le=1)
    encoder: str | None = _option(
        None, f"sentence encoder for embeddings, or none (default: {ENCODER})", min_length=1
    )
    classifier: str | None = _option(
        None, "encoder to tune for the utility test, such as roberta-base (default: linear)", min_length=1
    )
    fine_tune_attack: bool = _option(False, "also tune --model on the synthetic text, and attack that")

    echo: bool = _option(False, "The Canary's Echo: canaries in a target and in reference generators")
    canary_words: _Count | None = _option(
        None, "with --echo: a canary's length (default: 50, or what the records allow)", ge=4, le=200
    )
    canary_perplexity: float = _option(250.0, "of synthetic and prefix canaries, within 10%", gt=1, le=1e9)
    prefix_words: _Count | None = _option(None, "real words that open a prefix canary (default: 60% of it)")
    canary_label: Literal["natural", "artificial"] = _option(
        "natural", "with --echo: one of the data's classes, or a class named canary"
    )

    base: str | None = _option(
        None, "the model that was tuned (default: the one an adapter names)", min_length=1
    )
    canaries: Path | None = _option(None, "folder that `plant` wrote, in place of members and non-members")
    quick: bool = _option(False, "skip ReCaLL and the attacks that generate text")
    reference_models: int = _option(
        0,
        "even number of models to tune as references (default: 0, or 4 with --echo)",
        ge=0,
        le=256,
        multiple_of=2,
    )
    sampling_rate: _Positive | None = _option(
        None, "with --canaries: the claimed rate of Poisson sampling", le=1
    )
    noise_multiplier: _Positive | None = _option(None, "with --canaries: the claimed noise")

    records: int = _option(1000, "number of records to generate", ge=10, le=1_000_000)

    @field_validator("model", "base", "encoder", "classifier", mode="before")
    @classmethod
    def _folder_as_name(cls, value: Any) -> Any:
        return str(value) if isinstance(value, Path) else value

    @field_validator("ladder", "identifiers", "labels", mode="before")
    @classmethod
    def _split_list(cls, value: Any) -> Any:
        return str(value).split(",") if isinstance(value, str | int | float) else value

    @field_validator("labels")
    @classmethod
    def _distinct_labels(cls, value: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(sorted({label.strip() for label in value} - {""}))

    @field_validator("template")
    @classmethod
    def _names_the_label(cls, value: str) -> str:
        if "{label}" not in value:
            raise ValueError("should hold {label}")
        return value.replace("\\n", "\n")

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, value: str | None) -> str | None:
        try:
            "a".encode(value or "utf-8")
        except LookupError:
            raise ValueError("no such text encoding") from None
        return value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.prompt is None) != (self.completion is None) or (self.text and self.prompt):
            raise ValueError("give --text, or both --prompt and --completion")
        if self.ladder and len(set(self.ladder)) < len(self.ladder):
            raise ValueError("--ladder repeats an epsilon")
        for name in {"epsilon", "budget"} & self.model_fields_set if self.no_privacy else ():
            raise ValueError(f"--no-privacy and {flag(name)} contradict each other")
        if self.user and self.record_level:
            raise ValueError("--user and --record-level contradict each other")
        if not self.user and (self.method != "auto" or self.records_per_user):
            raise ValueError("--method and --records-per-user need --user COLUMN")
        if (self.sampling_rate or self.noise_multiplier) and not (
            self.sampling_rate and self.noise_multiplier and self.steps
        ):
            raise ValueError("a claimed mechanism needs --sampling-rate, --noise-multiplier and --steps")
        for name in {"labels", "template", "classifier"} & self.model_fields_set if not self.label else ():
            raise ValueError(f"{flag(name)} needs --label COLUMN")
        for name in set(_ECHO[1:]) & self.model_fields_set if not self.echo else ():
            raise ValueError(f"{flag(name)} needs --echo")
        if self.canary_kind != "auto" and self.echo != (self.canary_kind in ("real", "synthetic", "prefix")):
            raise ValueError(
                f"--canary-kind {self.canary_kind} {'does not go with' if self.echo else 'needs'} --echo"
            )
        if self.canary_label == "artificial" and not (self.label and self.canary_kind == "synthetic"):
            raise ValueError("--canary-label artificial needs --label and --canary-kind synthetic")
        if self.prefix_words and self.canary_kind != "prefix":
            raise ValueError("--prefix-words needs --canary-kind prefix")
        return self

    @property
    def synthesizes(self) -> bool:
        return bool(self.echo or self.model_fields_set & set(_SYNTHESIS))

    @property
    def unit(self) -> Literal["record", "user"]:
        return "user" if self.user else "record"

    @property
    def top_epsilon(self) -> float:
        return max(self.ladder) if self.ladder else self.epsilon

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(name for name in (self.text, self.prompt, self.completion) if name)

    @property
    def rank(self) -> int | None:
        return self.lora_r if self.tune == "lora" else None


def _all_but(*names: str) -> tuple[str, ...]:
    return tuple(name for name in Settings.model_fields if name not in (*names, *_AUDIT, "records"))


_READ = ("text", "prompt", "completion", "encoding", "sheet", "no_header", "user")
_FILE = (*_READ, "record_level", "method", "records_per_user", "identifiers")
_LOOP = ("ladder", "sweep", "no_baseline", "max_advantage", "min_gain", "holdout", "general_text")
_CHECKS = ("identifiers", "probes", "canary_count")
_TEXT_ATTACKS = ("encoder", "fine_tune_attack")
_SYNTHESIS = ("label", "labels", "template", "count", "temperature", "top_p", "classifier", *_TEXT_ATTACKS)
_ECHO = ("echo", "canary_words", "canary_perplexity", "prefix_words", "canary_label")
_GAME = ("canary_kind", "repeats", "reference_models", *_ECHO)
_AUDIT = ("base", "canaries", "quick", "sampling_rate", "noise_multiplier")
_TUNING = ("tune", "lora_r", "precision", "max_length", "max_chunks", "device", "seed")
_JUDGING = ("out", *_READ, "max_advantage", "identifiers")
_REFERENCES = ("reference_models", "steps", "batch_size", "learning_rate")
OPTIONS = {
    "run": _all_but("no_privacy", *_SYNTHESIS, *_GAME),
    "synthesize": _all_but(),
    "plan": _all_but("no_privacy"),
    "train": _all_but(*_LOOP, *_CHECKS, *_SYNTHESIS, *_GAME),
    "demo": (*_all_but("no_privacy", "sweep", *_FILE, *_SYNTHESIS, *_GAME), "records"),
    "audit": (*_JUDGING, *_AUDIT, "epsilon", "delta", "probes", *_REFERENCES, *_TUNING),
    "audit-text": (*_JUDGING, "canaries", *_TEXT_ATTACKS, "model", *_TUNING),
    "plant": (
        "out",
        "model",
        "tune",
        "canary_count",
        *_GAME,
        *_READ,
        "label",
        "template",
        "max_length",
        "seed",
    ),
}
_ECHO_DEFAULTS = {"repeats": 12, "reference_models": 4}
DEMO_DEFAULTS: dict[str, Any] = {
    "model": "distilbert/distilgpt2",
    "tune": "full",
    "ladder": (8, 2, 0.5),
    "holdout": 0.5,
    "probes": 8,
    "delta": 1e-5,
    "public_count": True,
    "out": Path("leakgauge-demo"),
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def resolve(command: str, options: Mapping[str, Any]) -> Settings:
    """Options override the `config` file, which may also hold options of other commands."""
    given = {name: value for name, value in options.items() if value is not None}
    stored = _read_config(Path(given.pop("config"))) if "config" in given else {}
    for names, known in ((given, OPTIONS[command]), (stored, tuple(Settings.model_fields))):
        for name in names:
            if name not in known:
                close = difflib.get_close_matches(name, known, 1)
                hint = f"; did you mean {close[0]!r}?" if close else ""
                raise UsageError(f"{command} has no option {name!r}{hint}")
    merged = {name: value for name, value in stored.items() if name in OPTIONS[command]} | given
    if command == "demo":
        merged = DEMO_DEFAULTS | {"sweep": True} | ({"ladder": None} if "epsilon" in merged else {}) | merged
    if merged.get("echo"):
        merged = _ECHO_DEFAULTS | merged
    elif command in ("synthesize", "plan", "plant"):
        for name in set(given) & ({"reference_models", "label"} if command == "plant" else set(_GAME[:3])):
            raise UsageError(f"{flag(name)} needs --echo")
    try:
        return Settings(**merged)
    except ValidationError as error:
        problem = error.errors()[0]
        message = problem["msg"].removeprefix("Value error, ").replace("Input should", "should")
        place = f"{flag(str(problem['loc'][0]))} {problem['input']}: " if problem["loc"] else ""
        raise UsageError(place + message) from None


def _read_config(path: Path) -> dict[str, Any]:
    try:
        stored = yaml.safe_load(path.read_bytes()) or {}
    except (OSError, yaml.YAMLError) as error:
        raise LeakgaugeError(f"cannot read the config {path}: {' '.join(str(error).split())}") from error
    if not isinstance(stored, dict):
        raise UsageError(f"{path} should hold options, one 'name: value' a line")
    return {str(name).lower().replace("-", "_"): value for name, value in stored.items() if value is not None}
