"""Reads and writes experiment files, and applies `key=value` overrides to them."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from ray_ood import limits
from ray_ood.errors import UserError, unknown
from ray_ood.io.decoding import decode_text
from ray_ood.io.storage import Folder

_PACKAGE = Path(__file__).parent.parent
# The wheel carries the experiments inside the package; a checkout has them beside it.
BUNDLED = next(
    (path for path in [_PACKAGE / "search_spaces"] if path.is_dir()),
    _PACKAGE.parent / "search_spaces",
)
# A dict of dotted keys, or `key=value` strings as on the command line.
Overrides = Mapping[str, Any] | Iterable[str]
# Their values are paths or names, whatever they look like.
_TEXT_KEYS = ("data", "source", "model.name", "embed.backbone", "decision.positive")
# Not the `=` in the name of a grid's cell, as in methods.rcsv[gamma=0.5].rho=1.
_AFTER_KEY = re.compile(r"=(?![^\[]*\]\.)")


class _Loader(yaml.SafeLoader):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.depth = self.values = 0
        # Each finished node's levels and values, with its aliases written out.
        self.extents: dict[yaml.Node, tuple[int, int]] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        """Check the size limits while reading: a few aliases can expand to billions of values."""
        mark, before = self.get_mark(), self.values
        is_alias = self.check_event(yaml.AliasEvent)
        self.depth += 1
        self.values += 1
        self._check(self.depth, mark)
        node = super().compose_node(parent, index)
        self.depth -= 1
        if is_alias:  # An alias to an unfinished node is a cycle.
            levels, values = self.extents.get(node, (limits.YAML_DEPTH, 1))
            self.values += values
            self._check(self.depth + levels, mark)
        else:
            inner = node.value if isinstance(node, yaml.CollectionNode) else []
            inner = [n for item in inner for n in (item if isinstance(item, tuple) else [item])]
            levels = 1 + max((self.extents[child][0] for child in inner), default=0)
            self.extents[node] = levels, self.values - before
        return node

    def _check(self, depth: int, mark: yaml.Mark) -> None:
        if depth > limits.YAML_DEPTH or self.values > limits.YAML_VALUES:
            past = f"{limits.YAML_DEPTH} levels of nesting"
            if self.values > limits.YAML_VALUES:
                past = f"{limits.YAML_VALUES:,} values, with its aliases written out"
            raise yaml.MarkedYAMLError(problem=f"it is past the limit of {past}", problem_mark=mark)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != "tag:yaml.org,2002:merge":
                if key.value in seen:
                    problem = f"the key '{key.value}' is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
                key.tag = "tag:yaml.org,2002:str"  # A study may be called `no` or `2024`.
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


# YAML 1.1 takes 1e-4 for text unless it has a dot and a signed exponent.
for _side in (_Loader, _Dumper):
    _side.add_implicit_resolver(
        "tag:yaml.org,2002:float",
        re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"),
        list("-+.0123456789"),
    )


def parse_yaml(text: str, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        tabs = "indent with spaces, not tabs" if "'\\t'" in str(error.problem) else error.problem
        raise UserError(f"{origin}{line} is not valid YAML: {tabs}.") from error
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise UserError(f"{origin} is not valid YAML: {str(error).splitlines()[0]}.") from error


def dump_yaml(document: Mapping[str, Any]) -> bytes:
    text = yaml.dump(
        dict(document), Dumper=_Dumper, sort_keys=False, allow_unicode=True, default_flow_style=None
    )
    return text.encode()


def one_line(value: Any) -> str:
    """A value as an override writes it."""
    text = yaml.dump([value], Dumper=_Dumper, sort_keys=False, default_flow_style=True, width=2**30)
    return text.strip()[1:-1]


def bundled() -> dict[str, Path]:
    return {path.stem: path for path in sorted(BUNDLED.glob("*.yaml"))}


def read_experiment(name: str) -> dict[str, Any]:
    """The document in a YAML file, on disk or S3, or in the bundled experiment of that name."""
    if not (remote := Folder.at(name)).is_local:
        if not remote.has():
            raise UserError(f"The experiment file {name} does not exist. Check its address.")
        return _document(remote.read(""), name)
    path = Path(name).expanduser()
    if not path.is_file():
        if name in bundled():
            path = bundled()[name]
        elif path.is_dir():
            raise UserError(f"{name} is a folder. Name a YAML file, and set data={name} after it.")
        elif path.suffix or len(path.parts) > 1:
            raise UserError(f"The experiment file {name} does not exist. Check its path.")
        else:
            raise unknown("experiment", name, bundled())
    if path.stat().st_size > limits.YAML_BYTES:
        raise UserError(
            f"{path} is larger than {limits.YAML_BYTES >> 20} MB, the limit for an experiment "
            "file. If it is your data, run `ray-ood prepare table` on it first."
        )
    return _document(path.read_bytes(), str(path))


def _document(content: bytes, origin: str) -> dict[str, Any]:
    document = parse_yaml(decode_text(content, origin), origin)
    if not isinstance(document, dict):
        raise UserError(f"{origin} must hold keys and values, starting with `data: ...`.")
    return document


def parse_overrides(overrides: Overrides | None) -> dict[str, Any]:
    if isinstance(overrides, Mapping):
        return dict(overrides)
    parsed = {}
    for item in [overrides] if isinstance(overrides, str) else overrides or ():
        name = _AFTER_KEY.split(item, maxsplit=1)[0]
        key, equals, text = name.strip(), item[len(name) :][:1], item[len(name) + 1 :].strip()
        if not key or not equals:
            raise UserError(f"'{item}' is not an override. Write key=value, as in search.trials=8.")
        is_text = key in _TEXT_KEYS and not text.startswith("{")
        parsed[key] = text if is_text else parse_yaml(text, f"The value of '{key}'")
    return parsed


def merge_section(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """`over` on top of `base`. Steps and epochs say the same thing, so each replaces the other."""
    length = ("steps", "epochs")
    replaced = length if any(over.get(key) for key in length) else ()
    return {key: value for key, value in base.items() if key not in replaced} | dict(over)


def with_override(document: Mapping[str, Any], key: str, value: Any) -> dict[str, Any]:
    # A study's name may hold dots, as `mine.py:Mine` and a grid's cell do.
    named = [name for name in document if key.startswith(f"{name}.") and isinstance(name, str)]
    head = max(named, key=len, default=key.partition(".")[0])
    if not (rest := key[len(head) + 1 :]):
        return merge_section(document, {head: value})
    inner = document.get(head)
    return {**document, head: with_override(inner if isinstance(inner, dict) else {}, rest, value)}
