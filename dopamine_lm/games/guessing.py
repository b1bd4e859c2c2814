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
        self.observation_space = text_space()
        self.action_space = text_space()
        self._subject = subject
        self._partner = checked_partner(partner)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Start:
        super().reset(seed=seed)
        subject = self._subject
        secret = pick(subject.secrets, seed, self.np_random)
        self._secret = secret
        partner = self._partner or (lambda messages: subject.answer(secret, messages[-1]["content"]))
        self._chat = PartnerChat(partner, subject.briefing(secret))
        self._heard: list[tuple[str, str]] = []
        return subject.opening, {}

    def step(self, action: str) -> Step:
        won = self._subject.is_guess(action, self._secret)
        if won:
            answer = "Yes."
        elif words(action):
            answer = self._chat.answer(action)
        else:
            answer = "Please ask a question."
        self._heard.append((action, answer))
        reward = 0.0 if won else -1.0
        ended = won or len(self._heard) == _TURNS
        return answer, reward, ended, False, {"won": won}

    def scripted_action(self) -> str:
        """Asks something that tells the remaining secrets apart, or guesses one. It knows only what it has heard."""
        subject = self._subject
        remaining = list(subject.secrets)
        for question, answer in self._heard:
            unguessed = [each for each in remaining if not subject.is_guess(question, each)]
            remaining = unguessed or remaining
            fitting = [each for each in remaining if words(subject.answer(each, question)) == words(answer)]
            remaining = fitting or remaining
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
        guesses = [self._subject.guess(secret) for secret in self._subject.secrets]
        return pick([*self._subject.questions, *guesses], None, self.np_random)
