"""The command line: arguments in, one result out, and an exit code."""

import argparse
import atexit
import gc
import io
import json
import logging
import os
import sys
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from typing import Literal, NoReturn, get_args, get_origin

from pydantic_core import to_json

import leakgauge
from leakgauge.errors import LeakgaugeError, UsageError, first_line
from leakgauge.progress import log
from leakgauge.settings import DEMO_DEFAULTS, OPTIONS, Settings, flag

_COMMANDS = {
    "demo": "run the LLM-CEG experiment on generated clinical records",
    "run": "train, attack, gauge and adjust; then report and release",
    "synthesize": "run, then write synthetic text and audit that text",
    "plan": "show what run or synthesize would do, and spend nothing",
    "train": "train one model, with no audit",
    "audit": "attack any model, with its members and non-members or with canaries",
    "audit-text": "attack any synthetic text, with its members and non-members or with canaries",
    "plant": "add canaries to a copy of the data, for training elsewhere",
    "account": "find epsilon from the noise, or the noise from epsilon",
    "report": "rebuild the report of a finished run or audit",
    "verify": "check a release's digests and recompute its epsilon",
}
_HELP = {
    ("audit", "out"): "folder for the report (default: leakgauge-audit)",
    ("audit", "epsilon"): "with --canaries: the claim to test (default: a leakgauge release's own)",
    ("audit", "steps"): "of the claimed mechanism, and of the reference models",
    ("audit", "user"): "column that says whose a record is; people are then attacked",
    ("audit-text", "out"): "folder for the report (default: leakgauge-audit-text)",
    ("audit-text", "user"): "column that says whose a record is; people are then attacked",
    ("audit-text", "canaries"): "folder that `plant --echo` wrote, in place of members and non-members",
    (
        "audit-text",
        "encoder",
    ): "sentence encoder for embeddings (default: none, or a small one with --canaries)",
    ("synthesize", "out"): "run folder (default: leakgauge-NAME-synthetic, after the data file)",
    ("plan", "out"): "run folder in which to store the policy and a page for an impact assessment",
    ("plant", "out"): "folder for the copy (default: leakgauge-canaries)",
    ("plant", "tune"): "how the model will be trained (default: lora)",
    ("plant", "user"): "column that says whose a record is; each canary is then a user",
    ("plant", "seed"): "for the canaries' text and places; never for their coins",
}
_VERDICT_CODES = {"pass": 0, "fail": 3, "inconclusive": 4}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="leakgauge",
        description=leakgauge.__doc__,
        epilog="Exit codes: 0 pass or done, 1 error, 2 usage, 3 fail, 4 inconclusive.",
    )
    parser.add_argument("--version", action="version", version=f"leakgauge {version('leakgauge')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, description=summary, allow_abbrev=False, argument_default=argparse.SUPPRESS
        )
        if name == "account":
            _add_accounting(command)
        elif name == "report":
            command.add_argument("run", metavar="RUN", help="run folder")
        elif name == "verify":
            command.add_argument("release", metavar="RELEASE", help="release folder")
            command.add_argument("--fingerprint", metavar="HEX", help="the one that was signed for")
        else:
            _add_settings(command, name)
        command.add_argument("--json", action="store_true", help="print the result as one JSON object")
        command.add_argument("--quiet", action="store_true", help="show no progress")
    return parser


def _add_accounting(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--sampling-rate", type=float, required=True, metavar="Q", help="of Poisson sampling"
    )
    command.add_argument("--steps", type=int, required=True, metavar="T")
    command.add_argument("--delta", type=float, required=True, metavar="D")
    known = command.add_mutually_exclusive_group(required=True)
    known.add_argument("--noise-multiplier", type=float, metavar="S", help="find epsilon for this noise")
    known.add_argument("--epsilon", type=float, metavar="E", help="find the least noise for this epsilon")
    command.add_argument(
        "--group-size", type=int, metavar="K", help="records protected together (default: 1)"
    )


def _add_settings(command: argparse.ArgumentParser, name: str) -> None:
    if name == "audit":
        command.add_argument(
            "model", metavar="MODEL", help="Hugging Face name, folder, adapter or run folder"
        )
    elif name == "audit-text":
        command.add_argument("synthetic", metavar="SYNTHETIC", help="file of synthetic records")
        command.add_argument(
            "--references", nargs="+", metavar="FILE", help="with --canaries: the references' text"
        )
    elif name != "demo":
        command.add_argument(
            "data", metavar="DATA", help="CSV, Excel, JSON, Parquet or text file, or a folder"
        )
    if name.startswith("audit"):
        command.add_argument("--members", metavar="FILE", help="records that the model was trained on")
        command.add_argument("--non-members", metavar="FILE", help="records like them that it never saw")
    command.add_argument("--config", metavar="FILE", help="YAML file of options; flags override it")
    for option in OPTIONS[name]:
        field = Settings.model_fields[option]
        text = str(field.description)
        default = DEMO_DEFAULTS.get(option, field.default) if name == "demo" else field.default
        if field.annotation is bool:
            command.add_argument(flag(option), action="store_true", help=text)
            continue
        if default not in (None, ()) and (default != field.default or "(default" not in text):
            text = f"{text.partition(' (default')[0]} (default: {default})".replace("\n", "\\n")
        choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else None
        command.add_argument(
            flag(option), choices=choices, help=_HELP.get((name, option), text).replace("%", "%%")
        )


def main(argv: Sequence[str] | None = None) -> int:
    command = partial(_main, sys.argv[1:] if argv is None else argv)
    if {"RANK", "MASTER_ADDR"} <= set(os.environ) and os.environ.get("WORLD_SIZE", "1") != "1":  # torchrun
        from leakgauge import ranks

        return ranks.lead(command)
    return command()


def _main(argv: Sequence[str]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a narrow locale must not lose a finished run's result
        sys.stdout.reconfigure(errors="backslashreplace")
    # The libraries' imports make a million lasting objects. Searching them for cycles, as they come and again
    # at the end, takes a fifth of a short command.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    handler = logging.StreamHandler()
    log.addHandler(handler)
    log.propagate = False  # dp-accounting's logger adds a handler to the root
    try:
        return _dispatch(argv)
    except (LeakgaugeError, OSError) as error:
        return _fail(" ".join(str(error).split()), 2 if isinstance(error, UsageError) else 1, argv)
    except KeyboardInterrupt:
        return _fail("interrupted; the same command reuses the finished stages", 1, argv)
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "memory" not in str(error):
            raise
        return _fail(
            f"out of memory; lower --max-length or use a smaller --model ({first_line(error)})", 1, argv
        )
    finally:
        log.removeHandler(handler)


def _dispatch(argv: Sequence[str]) -> int:
    options = vars(_parser().parse_args(argv))
    command, as_json = options.pop("command"), options.pop("json", False)
    log.setLevel(logging.WARNING if options.pop("quiet", False) else logging.INFO)
    result = getattr(leakgauge, command.replace("-", "_"))(**options)
    print(to_json(result, indent=2, ensure_ascii=True).decode() if as_json else result)
    return _VERDICT_CODES[result.verdict] if hasattr(result, "verdict") and command != "report" else 0


def _fail(message: str, code: int, argv: Sequence[str]) -> int:
    print(f"leakgauge: {message}", file=sys.stderr)
    if "--json" in argv:
        print(json.dumps({"error": message}))
    return code
