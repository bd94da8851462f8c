"""Takes paths out of a report, which is shared. A plugin keeps its file's name."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ray_ood.config.files import bundled
from ray_ood.config.plugins import is_plugin
from ray_ood.data.pins import LOCAL
from ray_ood.reporting.report_data import ReportData

_START = r"(?:/|~/|\.\.?/|[a-z][a-z0-9]*://)"
# A path among other words, as in an error's message. It ends at the first space or quote.
_IN_TEXT = re.compile(rf"""(?<![^\s'"=(\[{{,]){_START}[^\s'",]*""")


def last_part(path: str) -> str:
    return path.rstrip("/").rpartition("/")[2] or path


def without_paths(text: str) -> str:
    """For a message of any origin. A class may be spelt like a path, so this is not for names."""
    return _IN_TEXT.sub(lambda match: last_part(match[0]), text)


def short_command(line: str) -> str:
    """A command of `about.json`: `ray-ood tune EXPERIMENT [--method NAME] KEY=VALUE --out RUN`."""
    words = shlex.split(line)
    for place, word in enumerate(words):
        key, equals, value = word.partition("=")
        if words[place - 1] == "--out":
            words[place] = "RUN"
        elif words[place - 1] == "--from":
            words[place] = "OTHER_RUN"
        elif key == "tracking.mlflow":
            words[place] = f"{key}=URI"
        elif place == 2 and word not in bundled():
            words[place] = "EXPERIMENT" if word.endswith((".yaml", ".yml")) else "DATA"
        elif equals and key in ("data", "source"):
            words[place] = f"{key}={key.upper()}"
        elif equals and _is_path(value):
            words[place] = f"{key}={last_part(value) if is_plugin(value) else LOCAL}"
        else:
            words[place] = last_part(word) if is_plugin(word) else without_paths(word)
    return shlex.join(words)


def _is_path(text: str) -> bool:
    """With a single slash, such as `facebook/dinov2-small`, it is a published model's name."""
    if is_plugin(text) or re.match(_START, text):
        return "/" in text.rstrip("/")
    return text.count("/") > 1 and not re.search(r"[\s<{\[]|//", text)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _strings(item)
    elif isinstance(value, str):
        yield value


class Shortener:
    """Takes the paths that some runs name out of any text: their folders, models and plugins."""

    def __init__(self, reports: Sequence[ReportData]) -> None:
        short: dict[str, str] = {}
        for report_data in reports:
            named = [report_data.results["data"]["origin"].get("backbone")]
            named += [study.entry() for study, _ in report_data.studies.values()]
            short |= dict(map(_shortened, filter(_is_path, _strings(named))))
            short[report_data.run.folder.uri] = "RUN"
            if report_data.about.source:
                short[report_data.about.source["folder"]] = "DATA"
        self._pairs = sorted(short.items(), key=lambda pair: -len(pair[0]))

    def __call__(self, text: str) -> str:
        for path, short in self._pairs:
            text = text.replace(path, short)
        return text


def _shortened(path: str) -> tuple[str, str]:
    if not is_plugin(path):
        return path, LOCAL
    # A study's name has a plugin's file, but not the digest that its stored name ends with.
    file = path.rpartition(":")[0] or path
    return file, last_part(file)
