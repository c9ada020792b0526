"""A command's keywords, and the YAML file that `config` names, to its typed options."""

import difflib
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from leakgauge.errors import LeakgaugeError, UsageError
from leakgauge.options import ModelAudit, Options, Synthesis, flag

# One file may serve several commands. The last ones are single commands' own.
_IN_CONFIG = (*Synthesis.model_fields, *ModelAudit.model_fields, "records", "canaries", "tune_on")


def resolve[T: Options](kind: type[T], keywords: Mapping[str, Any], for_echo: Collection[str] = ()) -> T:
    """Keywords override the file. Those in `for_echo` mean nothing to this command without `echo`."""
    given = {name: value for name, value in keywords.items() if value is not None}
    stored = _read_config(Path(given.pop("config"))) if "config" in given else {}
    for names, known in ((given, kind.offered()), (stored, _IN_CONFIG)):
        for name in (name for name in names if name not in known):
            hint = "".join(
                f"; did you mean {close!r}?" for close in difflib.get_close_matches(name, known, 1)
            )
            raise UsageError(f"this command has no option {name!r}{hint}")
    merged = {name: value for name, value in stored.items() if name in kind.offered()} | given
    for name in given.keys() & for_echo if not merged.get("echo") else ():
        raise UsageError(f"{flag(name)} needs --echo")
    try:
        return kind(**merged)
    except ValidationError as error:
        problem = error.errors()[0]
        message = problem["msg"].removeprefix("Value error, ").replace("Input should", "should")
        place = f"{flag(str(problem['loc'][0]))} {problem['input']}: " if problem["loc"] else ""
        raise UsageError(place + message) from None


def _read_config(path: Path) -> dict[str, Any]:
    try:
        stored, tree = yaml.safe_load(text := path.read_bytes()) or {}, yaml.compose(text, yaml.SafeLoader)
    except (OSError, yaml.YAMLError) as error:
        raise LeakgaugeError(f"cannot read the config {path}: {' '.join(str(error).split())}") from error
    if not isinstance(stored, dict):
        raise UsageError(f"{path} should hold options, one 'name: value' a line")
    # The loader keeps the last of two like names, and says nothing.
    for name, count in Counter(
        _keyword(key.value) for key, _ in (tree.value if tree and stored else ())
    ).items():
        if count > 1:
            raise UsageError(f"{path} gives {flag(name)} twice")
    return {_keyword(name): value for name, value in stored.items() if value is not None}


def _keyword(name: object) -> str:
    return str(name).lower().replace("-", "_")
