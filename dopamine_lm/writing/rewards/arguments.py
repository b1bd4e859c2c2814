"""Matches a reward function's parameters with what it can be given."""

import functools
import inspect
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from inspect import Parameter, Signature
from typing import Any

from dopamine_lm.errors import warn
from dopamine_lm.utils.closures import enclosed_by, globals_of

_TEXTS = ("prompts", "completions")
OF_TRL = ("completion_ids", "trainer_state", "log_metric", "log_extra")
_MOST_DECORATORS = 8


def match_arguments(function: Callable[..., Any], columns: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Returns the names of the arguments to pass by position, and by keyword those to pass so.

    A function that TRL could call is called as TRL does, with every argument by keyword. Another that has a parameter
    `completions` gets those that it names. Any other gets the prompts and the completions first, under any names.
    """
    names = (*OF_TRL, *columns, *_TEXTS)
    signature = _behind_decorators(function, names)
    known = {_as_keyword(name, signature): name for name in names}
    if _says_nothing(signature):  # it may read either `args` or `kwargs`
        return list(_TEXTS), known
    if _accepts(signature, known) and _accepts(inspect.signature(function, follow_wrapped=False), known):
        return [], known

    parameters = signature.parameters
    positional = [name for name, each in parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]
    first_two = positional[:2]
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    is_for_trl = (takes_any or "completion_ids" in first_two) and set(first_two) <= known.keys()
    if "completions" in parameters or is_for_trl:
        if first_two[1:] == ["completions"] and first_two[0] not in known and "prompts" not in parameters:
            known[first_two[0]] = known.pop("prompts")
        named = list(itertools.takewhile(lambda name: name in known, first_two))
        by_position = [known[name] for name in named]
        passed = set(named)
    else:
        by_position = list(_TEXTS)
        passed = {*first_two, *_TEXTS}
        other_keywords = known.keys() - set(_TEXTS)
        if "prompts" in first_two[1:] or set(first_two) & other_keywords:
            warn(
                f"A reward function's parameters {' and '.join(first_two)} get the prompts and the completions, in "
                "that order. To have arguments passed by name, call one parameter `completions`."
            )
    by_keyword = {
        keyword: name
        for keyword, name in known.items()
        if keyword not in passed and (takes_any or keyword in parameters)
    }
    return by_position, by_keyword


def _as_keyword(column: str, signature: Signature) -> str:
    """Returns the keyword for a column, so that a column `Target Word` can match a parameter `target_word`."""
    plain = "_".join(column.lower().split())
    return plain if plain in signature.parameters and column not in signature.parameters else column


def _accepts(signature: Signature, keywords: Iterable[str]) -> bool:
    try:
        signature.bind(**dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def _says_nothing(signature: Signature) -> bool:
    """Whether it is `(*args, **kwargs)`, apart from options that are keyword-only."""
    parameters = list(signature.parameters.values())
    kinds = [each.kind for each in parameters if each.default is each.empty]
    is_open = kinds == [Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD]
    return is_open and parameters[0].kind is Parameter.VAR_POSITIONAL


def _behind_decorators(function: Any, names: Collection[str], depth: int = _MOST_DECORATORS) -> Signature:
    """A decorator without `functools.wraps` hides its function's signature. This finds it among what the wrapper holds.

    Trying one call and then another would pay twice, and would mistake the function's own errors for a mismatch.
    """
    signature = inspect.signature(function)
    if not depth or not _says_nothing(signature):
        return signature
    held, named = _callables_of(function)
    signatures = [_behind_decorators(each, names, depth - 1) for each in (*held, *named)]
    telling = [each for each in signatures if not _says_nothing(each)]
    likeliest_first = [each for each in telling if _accepts(each, names)]
    decorated = [each for each in signatures[: len(held)] if not _says_nothing(each)]
    likeliest_first += [each for each in decorated if {"completions", "completion_ids"} & each.parameters.keys()]
    likeliest_first += [each for each in decorated if _takes_two(each)]
    return likeliest_first[0] if likeliest_first else signature


def _takes_two(signature: Signature) -> bool:
    kinds = [each.kind for each in signature.parameters.values()]
    return kinds[:2] == [Parameter.POSITIONAL_OR_KEYWORD] * 2 or kinds == [Parameter.VAR_POSITIONAL]


def _callables_of(wrapper: Any) -> tuple[list[Any], list[Any]]:
    """Returns those in its closure or its attributes, and the global ones that it names."""
    if isinstance(wrapper, functools.partial):
        return _callables_of(wrapper.func)
    wrapper = inspect.unwrap(wrapper)
    if inspect.isfunction(wrapper) or inspect.ismethod(wrapper):
        held = list(enclosed_by(wrapper).values())
        named = list(globals_of(wrapper).values())
    else:
        held = list(getattr(wrapper, "__dict__", {}).values())
        named = []
    if inspect.ismethod(wrapper):  # its decorator holds the plain function, which also takes `self`
        held = [each.__get__(wrapper.__self__) if inspect.isfunction(each) else each for each in held]
    elif inspect.isfunction(type(wrapper).__call__):
        held.append(wrapper.__call__)
    return list(filter(_has_signature, held)), list(filter(_has_signature, named))


def _has_signature(value: Any) -> bool:
    try:
        inspect.signature(value)
    except (TypeError, ValueError):  # not callable, or built in
        return False
    return not inspect.isclass(value)
