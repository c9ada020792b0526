"""Groups of options, for the command line, the YAML file and Python alike. A command joins those it needs."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

MODEL, ENCODER = "HuggingFaceTB/SmolLM2-135M", "sentence-transformers/all-MiniLM-L6-v2"
Epsilon = Annotated[float, Field(ge=0.02, le=1000)]
Delta = Annotated[float, Field(ge=1e-11, le=0.01)]
Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
Name = Annotated[str, Field(min_length=1), BeforeValidator(lambda v: str(v) if isinstance(v, Path) else v)]
_Declared = Annotated[str, Field(pattern=r"\S", max_length=2000)] | None
_commas = BeforeValidator(
    lambda value: str(value).split(",") if isinstance(value, str | float | int) else value
)
_TRAINING = ("steps", "epochs", "time", "batch_size", "learning_rate", "clip_norm", "ladder")
_ECHO_ONLY = ("canary_words", "canary_perplexity", "prefix_words", "canary_label")


def _seconds(value: object) -> object:
    """A number is seconds in Python. Typed, it could as well be minutes, so it needs its unit."""
    if not isinstance(value, str):
        return value
    if not re.fullmatch(r"(\d+(\.\d+)? ?[hms] ?)+", value.strip().lower()):
        raise ValueError("should be a time with its unit, such as 90s, 30m or 1h30m")
    parts = re.findall(r"([\d.]+) ?([hms])", value.lower())
    return sum(float(number) * {"h": 3600, "m": 60, "s": 1}[unit] for number, unit in parts)


def _distinct(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted({name.strip() for name in names} - {""}))


def option(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


class Options(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True
    )
    fixed: ClassVar[frozenset[str]] = frozenset()  # fields that a command does not offer
    presets: ClassVar[dict[str, Any]] = {}  # a command's own defaults

    @classmethod
    def offered(cls) -> list[str]:
        return [name for name in cls.model_fields if name not in cls.fixed]

    def given(self, *names: str) -> list[str]:
        return [name for name in names if name in self.model_fields_set]


class Reading(Options):
    out: Path | None = option(None, "run folder (default: leakgauge-NAME, after the data file)")
    text: str | None = option(None, "column that holds the text or the messages")
    prompt: str | None = option(None, "column that holds the prompt")
    completion: str | None = option(None, "column that holds the completion")
    user: Name | None = option(None, "column that says whose a record is, to protect whole people")
    encoding: str | None = option(None, "encoding of a file that is not Unicode, such as cp1252")
    sheet: Name | None = option(None, "worksheet to read, if a workbook has several")
    no_header: bool = option(False, "the table's first row is a record; its columns are named 1, 2, 3")

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, value: str | None) -> str | None:
        try:
            "a".encode(value or "utf-8")
        except LookupError:
            raise ValueError("no such text encoding") from None
        return value

    @model_validator(mode="after")
    def _one_shape(self) -> Self:
        if (self.prompt is None) != (self.completion is None) or (self.text and self.prompt):
            raise ValueError("give --text, or both --prompt and --completion")
        return self

    @property
    def unit(self) -> Literal["record", "user"]:
        return "user" if self.user else "record"

    @property
    def text_columns(self) -> tuple[str, ...]:
        return tuple(name for name in (self.text, self.prompt, self.completion) if name)


class Tuning(Options):
    model: Name = option(MODEL, "Hugging Face name or folder")
    max_length: int = option(512, "tokens read at once, at most the model's context", ge=2)
    max_chunks: int = option(8, "chunks of --max-length kept of a longer record", ge=1, le=1024)
    tune: Literal["lora", "full"] = option("lora", "train small adapters (lora) or every weight")
    lora_r: int = option(8, "rank of the adapters, which sets their size", ge=1, le=1024)
    target_modules: Annotated[tuple[str, ...], _commas] = option(
        (), "layers that get adapters, such as q_proj,v_proj (default: all linear ones)"
    )
    quantize: Literal["4bit"] | None = option(None, "keep the frozen weights in 4 bits, to fit a large model")
    device_memory: float | None = option(
        None, "GiB of the GPU that the job may fill (default: what is free)", ge=1
    )
    steps: Count | None = option(None, "optimizer steps (default: from the data's size)", le=1_000_000)
    epochs: Positive | None = option(None, "visits to each record (default: from the data's size)", le=1000)
    batch_size: Count | None = option(None, "expected records a step (default: from the data's size)")
    learning_rate: Positive | None = option(
        None, "peak learning rate (default: from the model and the noise)"
    )
    device: Literal["auto", "cpu", "cuda"] = option("auto", "where to compute")
    precision: Literal["auto", "fp32", "bf16"] = option(
        "auto", "number format for training; auto takes the faster"
    )
    seed: int = option(
        0, "for starting weights and samples; the privacy noise is never seeded", ge=0, lt=2**63
    )

    @model_validator(mode="after")
    def _one_schedule(self) -> Self:
        if self.steps and self.epochs and self.batch_size:
            raise ValueError("give at most two of --steps, --epochs and --batch-size")
        for name in ("quantize", "target_modules") if self.tune == "full" else ():
            if getattr(self, name):
                raise ValueError(f"{flag(name)} is for adapters, so it does not go with --tune full")
        return self

    @field_validator("target_modules")
    @classmethod
    def _distinct_modules(cls, value: tuple[str, ...]) -> tuple[str, ...]:
        return _distinct(value)

    @property
    def classifies(self) -> bool:
        return False

    @property
    def rank(self) -> int | None:
        return self.lora_r if self.tune == "lora" else None


class Spending(Tuning, Reading):
    """What every private training takes."""

    epsilon: Epsilon = option(8.0, "privacy budget of the whole run; smaller is more private and less useful")
    delta: Delta = option(1e-7, "the chance that epsilon does not hold; keep it well below 1 / records")
    time: Annotated[Positive | None, BeforeValidator(_seconds)] = option(
        None, "about how long the command should take, such as 30m; it sets --epochs"
    )
    public_count: bool = option(
        False, "declare the counts of records and users public, so they need no noise"
    )
    record_level: bool = option(False, "protect single records, even if a column looks like a person's id")
    method: Literal["auto", "els", "uls"] = option("auto", "with --user: sample records (els) or users (uls)")
    records_per_user: Count | None = option(
        None, "with --user: most records of one person in a step (default: what learns most)", le=256
    )
    clip_norm: Positive | None = option(
        None, "limit on each record's or person's gradient (default: 0.1, less for uls)"
    )
    dataset: str | None = option(
        None, "name that joins all versions of this data in the ledger", pattern=r"\S"
    )
    budget: Positive | None = option(None, "store a limit on the total epsilon of all runs on this data")
    spend_again: bool = option(False, "allow a new charge in a run folder that has already spent privacy")
    no_privacy: bool = option(False, "train without privacy; all of it stays in private/")
    eval: Path | None = option(None, "file of other records on which to test the model, for your eyes only")
    operator: _Declared = option(None, "who makes the release; this and the next five are published")
    data_name: _Declared = option(None, "what the report calls the data")
    purpose: _Declared = option(None, "what the release is for")
    recipients: _Declared = option(None, "who gets the release")
    legal_basis: _Declared = option(None, "on what grounds the data is processed")
    data_origin: _Declared = option(None, "where the data comes from, and why it was collected")

    @model_validator(mode="after")
    def _no_contradiction(self) -> Self:
        for name in self.given("epsilon", "budget") if self.no_privacy else ():
            raise ValueError(f"--no-privacy and {flag(name)} contradict each other")
        for name in ("steps", "epochs", "public_count") if self.time else ():
            if getattr(self, name):
                why = "; it needs a noised count of the records' lengths" * (name == "public_count")
                raise ValueError(f"--time does not go with {flag(name)}{why}")
        if self.user and self.record_level:
            raise ValueError("--user and --record-level contradict each other")
        if not self.user and (self.method != "auto" or self.records_per_user):
            raise ValueError("--method and --records-per-user need --user COLUMN")
        return self

    @property
    def top_epsilon(self) -> float:
        return self.epsilon


class Judging(Options):
    max_advantage: float = option(
        0.1, "how well attacks may tell who was used: 0 is a coin toss, 1 is certainty", ge=0.001, le=1
    )
    identifiers: Annotated[tuple[str, ...], _commas] = option(
        (), "columns whose values appear in the text, such as name,mrn"
    )


class Probing(Judging):
    probes: int = option(
        32,
        "how hard to try to make the model write private text; 0 skips that",
        ge=0,
        le=10_000,
    )


class Canaries(Options):
    canary_count: int = option(
        1000, "made-up secrets (canaries) with which the training is tested", ge=100, le=100_000
    )


class Gated(Canaries, Probing, Spending):
    """What a run takes to gauge its models and to choose one."""

    ladder: Annotated[tuple[Epsilon, ...] | None, _commas] = option(
        None,
        "epsilons of the models to try in turn, such as 8,2,0.5; all are paid for",
        min_length=1,
        max_length=12,
    )
    sweep: bool = option(False, "train every model of the ladder, and take the best that passes")
    no_baseline: bool = option(False, "skip the model without privacy that is trained for comparison")
    min_gain: float = option(
        0.01, "least gain that counts as useful: in accuracy, or as a fall in loss", ge=0, lt=0.5
    )
    holdout: float | None = option(
        None, "share of the data set aside for the tests (default: by size)", ge=0.001, le=0.9
    )
    general_text: Path | None = option(None, "file of general text on which to measure perplexity")

    @model_validator(mode="after")
    def _possible_ladder(self) -> Self:
        if self.ladder and len(set(self.ladder)) < len(self.ladder):
            raise ValueError("--ladder repeats an epsilon")
        return self

    @property
    def top_epsilon(self) -> float:
        return max(self.ladder) if self.ladder else self.epsilon


class Run(Gated):
    """A gated run of either task."""

    task: Literal["generate", "classify"] = option("generate", "release a language model or a classifier")
    label: Name | None = option(None, "column that holds each record's class")
    labels: Annotated[tuple[str, ...], _commas] = option(
        (), "the classes, if they are no secret (default: the common ones, chosen privately)"
    )

    @model_validator(mode="before")
    @classmethod
    def _an_encoder_classifies(cls, given: dict[str, Any]) -> dict[str, Any]:
        return {"model": ENCODER} | given if given.get("task") == "classify" else given

    @field_validator("labels")
    @classmethod
    def _distinct_labels(cls, value: tuple[str, ...]) -> tuple[str, ...]:
        return _distinct(value)

    @model_validator(mode="after")
    def _possible_classifier(self) -> Self:
        if self.classifies and not self.label:
            raise ValueError("--task classify needs --label COLUMN")
        for name in ("prompt", "quantize", "general_text") if self.classifies else ():
            if getattr(self, name):
                raise ValueError(f"{flag(name)} does not go with --task classify")
        return self

    @property
    def classifies(self) -> bool:
        return self.task == "classify"


class TextAttacks(Judging, Tuning, Reading):
    encoder: Name | None = option(None, f"sentence encoder for embeddings, or none (default: {ENCODER})")
    fine_tune_attack: bool = option(False, "also tune --model on the synthetic text, and attack that")


class Planting(Canaries, Tuning, Reading):
    label: Name | None = option(None, "column that holds each record's class")
    template: str = option("{label}:\n", "the prompt that names a class; \\n is a line break")
    echo: bool = option(False, "The Canary's Echo: canaries in a target and in reference generators")
    canary_kind: Literal["auto", "template", "rare", "new", "real", "synthetic", "prefix"] = option(
        "auto", "the last three are for --echo; auto takes real there, else new for --tune full or rare"
    )
    repeats: int = option(1, "copies of each included canary (default: 1, or 12 with --echo)", ge=1, le=256)
    reference_models: int = option(
        4, "with --echo: an even number of references", ge=0, le=256, multiple_of=2
    )
    canary_words: int | None = option(
        None, "with --echo: a canary's length (default: 50, or what the records allow)", ge=4, le=200
    )
    canary_perplexity: float = option(
        250.0, "how surprising a synthetic or prefix canary is, within 10%", gt=1, le=1e9
    )
    prefix_words: Count | None = option(None, "real words that open a prefix canary (default: 60% of it)")
    canary_label: Literal["natural", "artificial"] = option(
        "natural", "with --echo: one of the data's classes, or a class named canary"
    )

    @field_validator("template")
    @classmethod
    def _names_the_label(cls, value: str) -> str:
        if "{label}" not in value:
            raise ValueError("should hold {label}")
        return value.replace("\\n", "\n")

    @model_validator(mode="after")
    def _possible_canaries(self) -> Self:
        for name in self.given("labels", "template", "classifier") if not self.label else ():
            raise ValueError(f"{flag(name)} needs --label COLUMN")
        for name in self.given(*_ECHO_ONLY) if not self.echo else ():
            raise ValueError(f"{flag(name)} needs --echo")
        if self.canary_kind != "auto" and self.echo != (self.canary_kind in ("real", "synthetic", "prefix")):
            fit = "does not go with" if self.echo else "needs"
            raise ValueError(f"--canary-kind {self.canary_kind} {fit} --echo")
        if self.canary_label == "artificial" and not (self.label and self.canary_kind == "synthetic"):
            raise ValueError("--canary-label artificial needs --label and --canary-kind synthetic")
        if self.prefix_words and self.canary_kind != "prefix":
            raise ValueError("--prefix-words needs --canary-kind prefix")
        return self

    @property
    def copies(self) -> int:
        return 12 if self.echo and not self.given("repeats") else self.repeats


class Synthesis(Planting, TextAttacks, Run):
    columns: Annotated[tuple[str, ...], _commas] = option(
        (), "other columns to release beside the text: categories, numbers or dates", max_length=32
    )
    count: Count | None = option(
        None, "records to write (default: about as many as there are)", le=10_000_000
    )
    temperature: float = option(1.0, "of sampling; lower gives plainer text", ge=0.01, le=100)
    top_p: Positive = option(0.95, "sample from the likeliest tokens that hold this share", le=1)
    classifier: Name | None = option(None, "encoder to tune for the utility test (default: a linear model)")

    @field_validator("columns")
    @classmethod
    def _distinct_columns(cls, value: tuple[str, ...]) -> tuple[str, ...]:
        return _distinct(name.casefold() for name in value)

    @model_validator(mode="after")
    def _releasable_columns(self) -> Self:
        if self.columns and self.no_privacy:
            raise ValueError("--columns does not go with --no-privacy")
        for name in {name.strip().casefold() for name in self.identifiers} & set(self.columns):
            raise ValueError(f"{name!r} is among the --identifiers, so --columns cannot release it")
        return self

    @property
    def tunes(self) -> bool:
        """Whether the model that writes is tuned first. Any option that shapes a training asks for that."""
        adapters = () if self.fine_tune_attack else ("tune", "lora_r", "target_modules")
        return self.no_privacy or bool(self.given(*_TRAINING, *adapters))


class ModelAudit(Probing, Tuning, Reading):
    base: Name | None = option(None, "the model that was tuned (default: the one an adapter names)")
    max_chunks: int = option(1024, "chunks of --max-length read of a longer record", ge=1, le=1024)
    label: Name | None = option(None, "for a classifier: the column that holds each record's class")
    quick: bool = option(False, "skip the slow attacks: ReCaLL, and those that generate text")
    reference_models: int = option(
        0, "even number of models to tune as references", ge=0, le=256, multiple_of=2
    )
    epsilon: Epsilon | None = option(None, "with --canaries: the claim to test (default: a release's own)")
    delta: Delta = option(1e-7, "the claim's delta")
    sampling_rate: Positive | None = option(None, "with --canaries: the claimed rate of sampling", le=1)
    noise_multiplier: Positive | None = option(None, "with --canaries: the claimed noise, over --steps")

    @model_validator(mode="after")
    def _whole_mechanism(self) -> Self:
        claimed = self.sampling_rate, self.noise_multiplier
        if any(claimed) and not (all(claimed) and self.steps):
            raise ValueError("a claimed mechanism needs --sampling-rate, --noise-multiplier and --steps")
        return self
