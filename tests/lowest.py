"""Prints each dependency at its lower bound, for `make lowest`."""

import re
import tomllib
from pathlib import Path


def lowest(requirement: str) -> str:
    name, bound = re.match(r"([^<>=]+)>=([^,;]+)", requirement).groups()
    return f"{name}=={bound}"


if __name__ == "__main__":
    root = Path(__file__).parent.parent
    project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
    for name, group in {"": project["dependencies"], **project["optional-dependencies"]}.items():
        if name != "dev":
            print(*map(lowest, group), sep="\n")
