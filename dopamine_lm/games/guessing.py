"""The rules that Twenty Questions and Guess My City share, when questions are written."""

from typing import Any, Protocol

import gymnasium

from dopamine_lm.envs.spec import text_space
from dopamine_lm.games.common import Start, Step, pick, words
from dopamine_lm.games.partner import Partner, PartnerChat, checked_partner

_TURNS = 20


class Subject(Protocol):
    """What is guessed at."""

    opening: str
    secrets: list[str]
    questions: list[str]  # for the scripted player

    def briefing(self, secret: str) -> str:
        """Tells a partner its part."""

    def answer(self, secret: str, question: str) -> str:
        """The scripted partner."""

    def guess(self, secret: str) -> str: ...

    def is_guess(self, text: str, secret: str) -> bool: ...


class GuessingGame(gymnasium.Env[str, str]):
    """A question costs 1, and the right guess nothing. The game judges guesses, so no partner can be talked round."""

    def __init__(self, subject: Subject, partner: Partner | None) -> None:
        self.observation_space, self.action_space = text_space(), text_space()
        self._subject, self._partner = subject, checked_partner(partner)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Start:
        super().reset(seed=seed)
        subject = self._subject
        self._secret = secret = pick(subject.secrets, seed, self.np_random)
        partner = self._partner or (lambda messages: subject.answer(secret, messages[-1]["content"]))
        self._chat, self._heard = PartnerChat(partner, subject.briefing(secret)), list[tuple[str, str]]()
        return subject.opening, {}

    def step(self, action: str) -> Step:
        won = self._subject.is_guess(action, self._secret)
        answer = "Yes." if won else self._chat.answer(action) if words(action) else "Please ask a question."
        self._heard.append((action, answer))
        return answer, 0.0 if won else -1.0, won or len(self._heard) == _TURNS, False, {"won": won}

    def scripted_action(self) -> str:
        """Asks something that tells the remaining secrets apart, or guesses one. It knows only what it has heard."""
        subject, remaining = self._subject, list(self._subject.secrets)
        for question, answer in self._heard:
            remaining = [each for each in remaining if not subject.is_guess(question, each)] or remaining
            remaining = [
                each for each in remaining if words(subject.answer(each, question)) == words(answer)
            ] or remaining
        asked = {question for question, _ in self._heard}
        telling = [
            question
            for question in subject.questions
            if question not in asked and len({subject.answer(each, question) for each in remaining}) > 1
        ]
        if telling and len(remaining) > 2:
            return pick(telling, None, self.np_random)
        return subject.guess(pick(remaining, None, self.np_random))

    def random_action(self) -> str:
        return pick([*self._subject.questions, *map(self._subject.guess, self._subject.secrets)], None, self.np_random)
