"""Where a completion ends: at an end token or a stop string, neither of which is part of its text."""

from collections.abc import Sequence

from dopamine_lm.errors import warn
from dopamine_lm.lm.backbone import Backbone


class Endings:
    def __init__(self, backbone: Backbone, stop_strings: Sequence[str]) -> None:
        self._backbone, self._stops = backbone, stop_strings
        # A completion's text leaves special tokens out, so these would never show in it.
        self._special_stops = [stop for stop in stop_strings if any(each in stop for each in backbone.special_tokens)]
        for stop in stop_strings:
            written = backbone.detokenize(backbone.plain_tokens(f"a {stop} a"), with_special=True)
            if (stop.strip() or stop) not in written:
                warn(f"Decoding.stop_strings holds {stop!r}, which {backbone.name} has no tokens for.")

    def closing_tokens(self) -> list[int]:
        """What closes a logged completion: the first stop string if the model can write it, or an end token."""
        backbone = self._backbone
        tokens = backbone.plain_tokens(self._stops[0]) if self._stops else []
        return tokens if tokens and self.read(tokens)[1] else backbone.end_tokens[:1]

    def read(self, tokens: list[int]) -> tuple[str, bool]:
        """Returns the text of a completion so far, and whether its newest token has ended it."""
        decode, has_ended = self._backbone.detokenize, tokens[-1] in self._backbone.end_tokens
        tokens = tokens[:-1] if has_ended else tokens
        if self._special_stops and (place := _first(self._special_stops, decode(tokens, True))) is not None:
            while len(decode(tokens, True)) > place:
                tokens, has_ended = tokens[:-1], True
        text = decode(tokens)
        place = _first(self._stops, text)
        return text[:place], has_ended or place is not None


def _first(stops: Sequence[str], text: str) -> int | None:
    return min((text.index(stop) for stop in stops if stop in text), default=None)
