"""Twenty Questions in free wording. The scripted partner answers what its table knows, and says so if it does not."""

import functools
import os

from dopamine_lm.games.common import words
from dopamine_lm.games.guessing import GuessingGame
from dopamine_lm.games.partner import Partner
from dopamine_lm.games.twenty_questions import OUR_TABLE, read_answers

_FILLER = frozenset(
    words(
        "a an the is it its s are be does do can could would will has have you your i my we they people this that one "
        "something thing object kind type sort of in on at by or and to with than through for as okay ok so then maybe "
        "think thinking guess answer often usually typically commonly found find live lives use uses used need needs "
        "part come taste tastes grow grows color colour colored"
    )
)
# Other wordings, as the words of our table's questions.
_SAME_AS = {
    **dict.fromkeys(words("big large larger huge"), "bigger person"),
    **dict.fromkeys(words("small tiny handheld"), "fit hand"),
    **dict.fromkeys(words("fly flies"), "move air"),
    **dict.fromkeys(words("eat edible food"), "eaten"),
    **dict.fromkeys(words("manmade artificial manufactured man"), "made"),
    **dict.fromkeys(words("electric electrical electronic"), "electricity"),
    **dict.fromkeys(words("wear clothing clothes wearable"), "worn"),
    **dict.fromkeys(words("house household indoors"), "home"),
    **dict.fromkeys(words("instrument musical music"), "musical instrument"),
    "creature": "animal",
    "human": "person",
    "predator": "hunt",
    "aquatic": "water",
    "transportation": "vehicle",
}


def written_twenty_questions(table: str | os.PathLike[str] = OUR_TABLE, partner: Partner | None = None) -> GuessingGame:
    return GuessingGame(Objects(table), partner)


class Objects:
    """The subject of Twenty Questions."""

    opening = "I am thinking of something. Ask me yes or no questions to find it."

    def __init__(self, table: str | os.PathLike[str]) -> None:
        self._answers = read_answers(table)
        self.secrets = list(self._answers)
        self.questions = list(self._answers[self.secrets[0]])
        self._column = functools.lru_cache(maxsize=256)(self._find_column)

    def briefing(self, secret: str) -> str:
        return f"The object is: {secret}. Answer each question about the {secret} with yes or no, and never name it."

    def answer(self, secret: str, question: str) -> str:
        if column := self._column(question):
            return "Yes." if self._answers[secret][column] else "No."
        is_wrong_guess = any(self.is_guess(question, each) for each in self.secrets)
        return "No." if is_wrong_guess else "I do not know."

    def guess(self, secret: str) -> str:
        return f"Is it the {secret}?"

    def is_guess(self, text: str, secret: str) -> bool:
        """It must name nothing else, so "Is it bigger than a cat?" is no guess."""
        if text == self.guess(secret):
            return True
        topic = _topic(secret)
        return bool(topic) and _topic(text) == topic

    def _find_column(self, question: str) -> str | None:
        """Finds the table's question that has every word asked, and of which an alternative is asked whole."""
        if question in self.questions:
            return question
        asked = _topic(question, translate=True)
        for column in self.questions:
            alternatives = [_topic(each, translate=True) for each in column.split(" or ")]
            has_every_word = asked <= frozenset.union(*alternatives)
            if has_every_word and any(each <= asked for each in alternatives if each):
                return column
        return None


@functools.lru_cache(maxsize=512)
def _topic(text: str, translate: bool = False) -> frozenset[str]:
    meant = words(text)
    if translate:
        translated = " ".join(_SAME_AS.get(word, word) for word in meant)
        meant = words(translated)
    return frozenset(word.removesuffix("s") for word in meant if word not in _FILLER)
