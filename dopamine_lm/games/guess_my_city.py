"""Guess My City, after LMRL-Gym's. The scripted partner answers from a table of 100 cities."""

import unicodedata
from pathlib import Path

from dopamine_lm.games.common import spaced, words
from dopamine_lm.games.guessing import GuessingGame
from dopamine_lm.games.partner import Partner
from dopamine_lm.utils.tables import read_table

# For each column of the table: the scripted player's question, the words that ask for it, and the answer.
_TOPICS = {
    "language": ("What language do people speak?", "language languages speak spoken", "Most people speak {}."),
    "climate": ("What is the weather like?", "climate weather hot cold warm rain snow winter summer", "It is {}."),
    "capital": ("Is your city a capital?", "capital government", "It is {}."),
    "coast": ("Is your city by the sea?", "sea coast coastal ocean beach beaches inland", "It is {}."),
    "sight": (
        "What is your city famous for?",
        "famous known landmark landmarks sight sights attraction attractions visit see tourist tourists",
        "Visitors come for {}.",
    ),
    "continent": ("Which continent is it on?", "continent where region world country located", "It is in {}."),
}


def guess_my_city(partner: Partner | None = None) -> GuessingGame:
    return GuessingGame(Cities(), partner)


class Cities:
    """The subject of Guess My City."""

    opening = "I am from a large city. Ask me questions to find out which."

    def __init__(self) -> None:
        header, *rows = read_table(Path(__file__).with_suffix(".csv"), "table")
        _, columns = header
        self._cities = {cells[0]: dict(zip(columns, cells, strict=True)) for _, cells in rows}
        self.secrets = list(self._cities)
        self.questions = [question for question, _, _ in _TOPICS.values()]
        self._names = {
            column: {city[column]: _plain(city[column]) for city in self._cities.values()}
            for column in ("city", "country", "continent", "language")
        }

    def briefing(self, secret: str) -> str:
        home = f"{secret}, {self._cities[secret]['country']}"
        return f"You are from {home}. Answer each question about your city in a sentence. Never name it or its country."

    def answer(self, secret: str, question: str) -> str:
        city = self._cities[secret]
        if named := self._named("city", question):
            return "No." if len(named) == 1 else "Please guess one city at a time."
        for column in ("country", "continent", "language"):
            if named := self._named(column, question):
                return "Yes." if city[column] in named else "No."
        asked = set(words(question))
        answers = []
        for column, (_, keys, answer) in _TOPICS.items():
            if asked & set(words(keys)):
                answers.append(answer.format(city[column]))
        return " ".join(answers[:2]) or "I cannot say. Ask about the place, its language, its weather or its sights."

    def guess(self, secret: str) -> str:
        return f"Are you from {secret}?"

    def is_guess(self, text: str, secret: str) -> bool:
        """A list of cities is no guess."""
        return self._names["city"][secret] in _plain(text) and len(self._named("city", text)) == 1

    def _named(self, column: str, text: str) -> list[str]:
        plain = _plain(text)
        return [name for name, spelling in self._names[column].items() if spelling in plain]


def _plain(text: str) -> str:
    """Drops case, accents and punctuation, and puts a space on each side of every word."""
    decomposed = unicodedata.normalize("NFKD", text)
    unaccented = decomposed.encode("ascii", "ignore").decode()
    return spaced(unaccented)
