"""The error that a user can fix, and the wording that such errors share."""

import difflib
import itertools
from collections.abc import Iterable


class UserError(Exception):
    """A mistake in the input, which the user can fix.

    Every public function raises it, and the `ray-ood` command prints it and exits with status 2.

    Parameters
    ----------
    message : str
        What is wrong, and how to fix it.

    Examples
    --------
    >>> import ray_ood
    >>> try:
    ...     ray_ood.prepare("waterbird")
    ... except ray_ood.UserError as error:
    ...     print(error)
    Unknown benchmark 'waterbird'. Did you mean 'waterbirds'?
    """


class StorageError(UserError, OSError):
    """A full disk, or a store that denies access or is unreachable. It is not a trial's fault."""


def some_of(names: Iterable[str], width: int = 300) -> str:
    """The names, with commas. Of a list that is longer than `width`, the rest are only counted."""
    names = list(names)
    ends = itertools.accumulate(len(name) + 2 for name in names)
    count = max(1, sum(end <= width for end in ends))
    more = len(names) - count
    return ", ".join(names[:count]) + f", and {more:,} more" * (more > 0)


def unknown(what: str, name: object, known: Iterable[str], where: str = "") -> UserError:
    """The error for an unknown `name`. It suggests the closest known name, or lists them all."""
    names = list(known)
    lowered = {candidate.lower(): candidate for candidate in names}
    near = difflib.get_close_matches(str(name).lower(), lowered, n=1)
    if near:
        fix = f"Did you mean '{lowered[near[0]]}'?"
    elif not names:
        fix = "Nothing can be set there."
    else:
        fix = f"Choose from: {some_of(names, 450)}."
    return UserError(f"Unknown {what} '{name}'{f' in {where}' if where else ''}. {fix}")


def summary(error: BaseException) -> str:
    """One line that says what went wrong."""
    lines = str(error).strip().splitlines()
    first = lines[0] if lines else ""
    return first if isinstance(error, UserError) else f"{type(error).__name__}: {first}"
