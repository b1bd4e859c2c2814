"""Matches a reward function's parameters with what it can be given."""

import inspect
import itertools
from collections.abc import Sequence

from dopamine_lm.errors import warn

_TEXTS = ("prompts", "completions")
OF_TRL = ("completion_ids", "trainer_state", "log_metric", "log_extra")


def match_arguments(signature: inspect.Signature, columns: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Returns the names of the arguments to pass by position, and by keyword those to pass so.

    A function that has a parameter `completions`, or is otherwise written for TRL, gets all arguments by name.
    Any other gets the prompts and the completions first, whatever it calls them.
    """
    parameters, kinds = signature.parameters, {each.kind for each in signature.parameters.values()}
    known = {_as_keyword(name, signature): name for name in (*OF_TRL, *columns, *_TEXTS)}
    first_two = [name for name, each in parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD][:2]
    takes_any = inspect.Parameter.VAR_KEYWORD in kinds
    is_for_trl = (takes_any or "completion_ids" in first_two) and inspect.Parameter.VAR_POSITIONAL not in kinds
    if "completions" in parameters or (is_for_trl and set(first_two) <= known.keys()):
        if first_two[1:] == ["completions"] and first_two[0] not in known and "prompts" not in parameters:
            known[first_two[0]] = known.pop("prompts")
        named = list(itertools.takewhile(known.__contains__, first_two))
        by_position, passed = [known[name] for name in named], set(named)
    else:
        by_position, passed = list(_TEXTS), {*first_two, *_TEXTS}
        if "prompts" in first_two[1:] or set(first_two) & known.keys() - set(_TEXTS):
            warn(
                f"A reward function's parameters {' and '.join(first_two)} get the prompts and the completions, in "
                "that order. To have arguments passed by name, call one parameter `completions`."
            )
    return by_position, {
        keyword: name
        for keyword, name in known.items()
        if keyword not in passed and (takes_any or keyword in parameters)
    }


def _as_keyword(column: str, signature: inspect.Signature) -> str:
    """Returns the keyword for a column, so that a column `Target Word` can match a parameter `target_word`."""
    plain = "_".join(column.lower().split())
    return plain if plain in signature.parameters and column not in signature.parameters else column
