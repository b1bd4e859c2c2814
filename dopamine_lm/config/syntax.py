"""Finds mistakes in gin text that gin's own parser would misread, or report only as "Expected newline"."""

import contextlib
import io
import tokenize
import unicodedata
from collections.abc import Iterator

DEEPEST_NESTING = 50
_LONGEST_NUMBER = 400  # characters

_SKIPPED = (tokenize.COMMENT, tokenize.NL, tokenize.INDENT, tokenize.DEDENT)
_SPELLINGS = {"true": "True", "false": "False", "none": "None", "null": "None", "inf": "1e999"}
_LOOKALIKES = {
    **dict.fromkeys("\u2018\u2019\u201a\u201c\u201d\u201e\u00ab\u00bb`", "a straight quote"),
    **dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212", "a plain -"),
}


def first_slip(text: str) -> tuple[int, str] | None:
    """Returns the line number of the first mistake and advice on fixing it, or None."""
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        return line, "it holds a NUL character. Save it as UTF-8"
    depth = 0
    previous = None
    earlier = None  # the token before `previous`
    for token in _tokens(text):
        slip = None if token.type == tokenize.STRING else _odd_character(token.string)
        if token.string in ("(", "[", "{"):
            depth += 1
        elif token.string in (")", "]", "}"):
            depth -= 1
        if depth > DEEPEST_NESTING:
            slip = f"brackets may nest {DEEPEST_NESTING} deep"
        if previous and not slip:
            slip = _misplaced(earlier, previous, token, depth)
        if slip:
            line, _ = token.start
            return line, slip
        earlier = previous
        previous = token
    return None


def _tokens(text: str) -> Iterator[tokenize.TokenInfo]:
    with contextlib.suppress(tokenize.TokenError, SyntaxError, ValueError):  # gin's parser reports these itself
        for token in tokenize.generate_tokens(io.StringIO(text).readline):
            if token.type not in _SKIPPED and token.string not in (" ", "\t"):
                yield token


def _odd_character(text: str) -> str | None:
    for character in text:
        if character in _LOOKALIKES or not (character.isascii() or character.isalnum()):
            plain = "a plain space" if character.isspace() else _LOOKALIKES.get(character)
            advice = f"Write {plain}" if plain else "It can stand only in a string or a comment"
            name = f"U+{ord(character):04X} {unicodedata.name(character, '')}".strip()
            return f"it holds {name}. {advice}"
    return None


def _misplaced(
    earlier: tokenize.TokenInfo | None, previous: tokenize.TokenInfo, token: tokenize.TokenInfo, depth: int
) -> str | None:
    word = token.string
    if previous.string == "-" and word in ("%", "@"):  # gin would drop the minus
        return f"a minus cannot stand before {word}. Write the negative number itself"
    if token.type == tokenize.NUMBER and len(word) > _LONGEST_NUMBER:
        return f"a number may have {_LONGEST_NUMBER} digits"
    follows_bare_comma = previous.string == "," and depth == 0
    if token.type == tokenize.NUMBER and follows_bare_comma and earlier and earlier.type == tokenize.NUMBER:
        return f"{earlier.string},{word} has a comma. A number has only a decimal point, and a list needs brackets"
    is_value = previous.string == "=" or (depth > 0 and previous.string in "([{,:")
    if token.type == tokenize.NAME and is_value and word not in ("True", "False", "None"):
        if word.lower() in _SPELLINGS:
            return f"write {_SPELLINGS[word.lower()]}, not {word}"
        return f"{word} is no value. Write strings in quotes, parts as @Name and macros as %NAME"
    return None
