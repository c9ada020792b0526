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
from importlib import import_module
from typing import Any, Literal, NoReturn, get_args, get_origin

from pydantic_core import to_json

import leakgauge
from leakgauge.errors import LeakgaugeError, UsageError, first_line
from leakgauge.options import Options, flag
from leakgauge.progress import log
from leakgauge.version import VERSION

# Each has a module in `commands`, which is imported only if it is chosen.
COMMANDS = {
    "demo": "try it on generated clinical records; --quick takes two minutes",
    "plan": "show what a run would do, cost and take; it spends no privacy",
    "run": "train a private model or classifier, attack it, and release it if it passes",
    "synthesize": "write private synthetic text, attack it, and release it if it passes",
    "train": "train one private model, without testing it",
    "sign": "sign a release with your SSH key",
    "verify": "check that a release is unchanged, signed, and as private as it says",
    "export": "write a released model as one folder, ready to serve",
    "ledger": "list the privacy that each data set has spent, and what remains",
    "report": "write the report of a finished run or audit again",
    "audit": "test whether any model or classifier gives away what it was trained on",
    "audit-text": "test whether any synthetic text gives away what it was made from",
    "plant": "add made-up secrets (canaries) to a copy of the data, to audit a training elsewhere",
    "account": "find epsilon from the noise, or the noise from epsilon",
}
_ARGUMENTS: dict[str, dict[str, Any]] = {
    "data": {"metavar": "DATA", "help": "CSV, Excel, JSON, Parquet or text file, or a folder"},
    "model": {"metavar": "MODEL", "help": "Hugging Face name, folder, adapter or run folder"},
    "synthetic": {"metavar": "SYNTHETIC", "help": "file of synthetic records"},
    "run": {"metavar": "RUN", "help": "run folder"},
    "release": {"metavar": "RELEASE", "help": "release folder"},
    "--fingerprint": {"metavar": "HEX", "help": "the release's, as its maker told you"},
    "--key": {
        "metavar": "FILE",
        "help": "SSH key: your private one to sign, the signer's public one to verify",
    },
    "--members": {"metavar": "FILE", "help": "records that the model was trained on"},
    "--non-members": {"metavar": "FILE", "help": "records like them that it never saw"},
    "--references": {"metavar": "FILE", "nargs": "+", "help": "with --canaries: the references' text"},
    "--config": {"metavar": "FILE", "help": "YAML file of options; flags override it"},
    "--json": {"nargs": 0, "help": "print the result as one JSON object"},
    "--quiet": {"nargs": 0, "help": "show no progress"},
}
_VERDICT_CODES = {"pass": 0, "fail": 3, "inconclusive": 4}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")


class _Once(argparse.Action):
    """argparse would keep the last of two epsilons, and say nothing."""

    def __call__(self, parser: argparse.ArgumentParser, parsed: Any, value: Any, name: Any = None) -> None:
        if self.dest in parsed:
            parser.error(f"{name} is given twice")
        setattr(parsed, self.dest, self.nargs == 0 or value)


def _parser(argv: Sequence[str]) -> argparse.ArgumentParser:
    epilog = "Exit codes: 0 pass or done, 1 error, 2 usage, 3 fail, 4 inconclusive."
    parser = _Parser(prog="leakgauge", description=leakgauge.__doc__, epilog=epilog)
    parser.add_argument("--version", action="version", version=f"leakgauge {VERSION}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, description=summary, allow_abbrev=False, argument_default=argparse.SUPPRESS
        )
        if name in argv[:1]:
            module = import_module(f"leakgauge.commands.{name.replace('-', '_')}")
            for argument in (*module.ARGUMENTS, "--json", "--quiet"):
                command.add_argument(argument, action=_Once, **_ARGUMENTS[argument])
            _add_options(command, getattr(module, "CommandOptions", Options))
    return parser


def _add_options(command: argparse.ArgumentParser, kind: type[Options]) -> None:
    for name in kind.offered():
        field = kind.model_fields[name]
        text, switch = str(field.description).replace("%", "%%"), field.annotation is bool
        default = kind.presets.get(name, None if "(default" in text else field.default)
        if not (switch or field.is_required() or default in (None, ())):
            text = f"{text.partition(' (default')[0]} (default: {default})".replace("\n", "\\n")
        command.add_argument(
            flag(name),
            action=_Once,
            nargs=0 if switch else None,
            required=field.is_required(),
            choices=get_args(field.annotation) if get_origin(field.annotation) is Literal else None,
            help=text,
        )


def main(argv: Sequence[str] | None = None) -> int:
    command = partial(_main, sys.argv[1:] if argv is None else argv)
    if {"RANK", "MASTER_ADDR"} <= set(os.environ) and os.environ.get("WORLD_SIZE", "1") != "1":  # torchrun
        from leakgauge.distributed import ranks

        return ranks.lead(command)
    return command()


def _main(argv: Sequence[str]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a narrow locale must not lose a finished run's result
        sys.stdout.reconfigure(errors="backslashreplace")
    # The libraries' imports make a million lasting objects. Searching them for cycles, as they come and again
    # at the end, takes a fifth of a short command.
    gc.set_threshold(200_000)
    # Triton lists as leaked whatever is left uncollected.
    atexit.register(lambda: None if "triton" in sys.modules else gc.freeze())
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
            f"out of memory; nothing more is charged if you free some and repeat the command. For a new run, "
            f"see `plan --device-memory` ({first_line(error)})",
            1,
            argv,
        )
    finally:
        log.removeHandler(handler)


def _dispatch(argv: Sequence[str]) -> int:
    options = vars(_parser(argv).parse_args(argv))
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
