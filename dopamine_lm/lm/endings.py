"""Where a completion ends: at an end token or a stop string, neither of which is part of its text."""

from collections.abc import Sequence
from typing import NamedTuple

from dopamine_lm.errors import warn
from dopamine_lm.lm.tokenizer import Tokenizer


class Ending(NamedTuple):
    text: str
    has_ended: bool  # whether the newest token has ended it
    stop: str  # the stop string that did, if any


class Endings:
    """Finds the end of a completion. With `ends_with_line`, a line break is the first stop string."""

    def __init__(self, tokenizer: Tokenizer, stop_strings: Sequence[str], ends_with_line: bool = False) -> None:
        self._tokenizer = tokenizer
        self._stops = list(stop_strings)
        if ends_with_line and "\n" in tokenizer.detokenize(tokenizer.plain_tokens("a\na")):
            self._stops.insert(0, "\n")
        # A completion's text leaves special tokens out, so these would never show in it.
        self._special_stops = [stop for stop in stop_strings if any(each in stop for each in tokenizer.special_tokens)]
        self.has_stop_strings = bool(self._stops)
        whole = [tokens[0] for tokens in map(tokenizer.plain_tokens, self._stops) if len(tokens) == 1]
        self.final_tokens = [*tokenizer.end_tokens, *whole]  # those that a graph can stop at, without reading the text
        for stop in stop_strings:
            written = tokenizer.detokenize(tokenizer.plain_tokens(f"a {stop} a"), with_special=True)
            if (stop.strip() or stop) not in written:
                warn(f"Decoding.stop_strings holds {stop!r}, which {tokenizer.name} has no tokens for.")

    def closing_tokens(self) -> list[int]:
        """Returns the first stop string's tokens if the model can write it, or else an end token."""
        tokenizer = self._tokenizer
        tokens = tokenizer.plain_tokens(self._stops[0]) if self._stops else []
        if tokens and not self.is_cut(tokens):
            return tokens
        return tokenizer.end_tokens[:1]

    def read(self, tokens: list[int], more_stops: Sequence[str] = ()) -> Ending:
        """Reads a completion so far."""
        decode = self._tokenizer.detokenize
        has_ended = tokens[-1] in self._tokenizer.end_tokens
        if has_ended:
            tokens = tokens[:-1]
        if self._special_stops:
            place, stop = _first(self._special_stops, decode(tokens, with_special=True))
            while stop and len(decode(tokens, with_special=True)) > place:
                tokens = tokens[:-1]
                has_ended = True
        text = decode(tokens)
        place, stop = _first([*self._stops, *more_stops], text)
        return Ending(text[:place], has_ended or bool(stop), stop)

    def is_cut(self, tokens: list[int]) -> bool:
        """Returns whether a completion ran into `Decoding.max_new_tokens` before it ended."""
        return not self.read(tokens).has_ended


def _first(stops: Sequence[str], text: str) -> tuple[int, str]:
    """Returns the place of the first stop string and that string, or the text's length and ''."""
    return min(((text.index(stop), stop) for stop in stops if stop in text), default=(len(text), ""))
