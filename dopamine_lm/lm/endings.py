"""Where a completion ends: at an end token or a stop string, neither of which is part of its text."""

from collections.abc import Sequence

from dopamine_lm.errors import warn
from dopamine_lm.lm.tokenizer import Tokenizer


class Endings:
    def __init__(self, tokenizer: Tokenizer, stop_strings: Sequence[str], ends_with_line: bool = False) -> None:
        has_line_break = ends_with_line and "\n" in tokenizer.detokenize(tokenizer.plain_tokens("a\na"))
        self._tokenizer, self._stops = tokenizer, [*["\n"] * has_line_break, *stop_strings]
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
        return tokens if tokens and self.read(tokens)[1] else tokenizer.end_tokens[:1]

    def read(self, tokens: list[int]) -> tuple[str, bool]:
        """Returns the text of a completion so far, and whether its newest token has ended it."""
        decode, has_ended = self._tokenizer.detokenize, tokens[-1] in self._tokenizer.end_tokens
        tokens = tokens[:-1] if has_ended else tokens
        if self._special_stops and (place := _first(self._special_stops, decode(tokens, True))) is not None:
            while len(decode(tokens, True)) > place:
                tokens, has_ended = tokens[:-1], True
        text = decode(tokens)
        place = _first(self._stops, text)
        return text[:place], has_ended or place is not None

    def is_cut(self, tokens: list[int]) -> bool:
        """Returns whether a completion ran into `Decoding.max_new_tokens` before it ended."""
        return not self.read(tokens)[1]


def _first(stops: Sequence[str], text: str) -> int | None:
    return min((text.index(stop) for stop in stops if stop in text), default=None)
