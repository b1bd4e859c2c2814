"""Converts the records of LMRL-Gym's data files (Abdulhai et al. 2023) into episodes."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any

import pydantic

from dopamine_lm.errors import UserError
from dopamine_lm.games.car_dealer import sale_reward
from dopamine_lm.offline.episodes import (
    ANYTHING,
    FLAG,
    NUMBER,
    TEXT,
    Fields,
    Flag,
    Kind,
    LoggedEpisode,
    Number,
    satisfying,
)

Piece = tuple[str, bool, float]  # a text, whether it is the agent's action, and its reward

_PAIR = Kind("[text, is_action]", Annotated[tuple[str, Flag], pydantic.Strict(False)])  # JSON has lists for tuples
_QUESTION = Kind('a question and its answer, parted by "? "', Annotated[str, satisfying(lambda line: "? " in line)])
_ROLES = ("dealer", "seller", "buyer")
_ROLE = Kind("Dealer, Seller or Buyer", Annotated[str, satisfying(lambda role: role.lower() in _ROLES)])
_PRICE = Kind("0, or a number of 1 or more", Annotated[Number, satisfying(lambda price: price == 0 or price >= 1)])
_MOST_QUESTIONS = 20


def is_step(item: Any) -> bool:
    return isinstance(item, dict) and "state" in map(str.lower, item)


def from_steps(record: list[Any]) -> LoggedEpisode:
    """Reads a list of steps, the format of the fully observed maze and of chess."""
    steps = [Fields(step, f"[{index}].") for index, step in enumerate(record)]
    if not steps:
        raise UserError("the list has no steps")
    states = [step.one("state", TEXT) for step in steps]
    last_state = steps[-1].one("next_state", TEXT) if "next_state" in steps[-1] else states[-1]
    return LoggedEpisode(
        observations=[*states, last_state],
        actions=[step.one("action", TEXT) for step in steps],
        rewards=[float(step.one("reward", NUMBER)) for step in steps],
        terminated=_ends([step.one("done", FLAG) for step in steps], "done", last=1),
    )


def _from_history(fields: Fields) -> LoggedEpisode:
    """Reads a text history. The walls-only maze logs a reward for each text, and Text-Nav one for each action."""
    texts = fields.each("text_history", TEXT)
    rewards = fields.each("rewards", NUMBER, len(texts), len(texts) // 2)
    dones = fields.each("dones", FLAG, len(rewards))
    from_last_action = 1 + len(texts) % 2
    if len(rewards) < len(texts):
        rewards = [rewards[index // 2] if index % 2 else 0 for index in range(len(texts))]
        from_last_action = 1
    pieces = [(text, index % 2 == 1, rewards[index]) for index, text in enumerate(texts)]
    return _from_pieces(pieces, _ends(dones, "dones", from_last_action))


def _from_sequence(fields: Fields) -> LoggedEpisode:
    """Reads a Wordle game."""
    sequence = fields.each("sequence", _PAIR)
    rewards = [0, *fields.each("reward", NUMBER, max(len(sequence) - 1, 0))]
    pieces = [(text, bool(is_action), reward) for (text, is_action), reward in zip(sequence, rewards, strict=False)]
    return _from_pieces(pieces, bool(fields.one("done", FLAG)))


def whole_games(episodes: Iterable[LoggedEpisode]) -> Iterator[LoggedEpisode]:
    """Joins the records of single moves into games. Other episodes pass as they are."""
    game: LoggedEpisode | None = None
    for episode in episodes:
        if game and episode.is_move:
            game.observations[-1:] = episode.observations
            game.actions += episode.actions
            game.rewards += episode.rewards
            game.terminated = episode.terminated
            game.next_record_follows = episode.next_record_follows
        else:
            if game:
                yield game
            game = episode
        if not game.next_record_follows:
            yield game
            game = None
    if game:
        yield game


def _to_clone(fields: Fields, state: str = "in_text", action: str = "out_text") -> LoggedEpisode:
    """Reads a chess position and its move as a one-step episode without rewards, for behaviour cloning."""
    observations = [fields.one(state, TEXT), ""]
    actions = [fields.one(action, TEXT)]
    return LoggedEpisode(observations, actions, rewards=[0.0], terminated=True, has_rewards=False)


def _from_move(fields: Fields) -> LoggedEpisode:
    """Reads one move of a chess game. A record with neither `reward` nor `done` is usable only for cloning."""
    if not ("reward" in fields or "done" in fields):
        return _to_clone(fields, "from_state", "action")
    state = fields.one("from_state", TEXT)
    done = bool(fields.one("done", FLAG))
    after = [fields.one(name, TEXT) for name in ("next_state", "to_state") if name in fields]
    stand_in = "" if done else state
    return LoggedEpisode(
        observations=[state, after[0] if after else stand_in],
        rewards=[float(fields.one("reward", NUMBER))],
        actions=[fields.one("action", TEXT)],
        terminated=done,
        is_move=True,
        next_record_follows=not (done or after),
    )


def _from_lines(fields: Fields) -> LoggedEpisode:
    has_roles = any(isinstance(line, dict) for line in fields.each("lines", ANYTHING))
    return _from_sale(fields) if has_roles else _from_questions(fields)


def _from_questions(fields: Fields) -> LoggedEpisode:
    """Reads Twenty Questions or Guess My City. Each question gives -1, except a correct final guess.

    The field `word` is the secret, so it stays out of the observations.
    """
    pieces: list[Piece] = []
    lines = fields.each("lines", _QUESTION)
    for line in lines:
        question, _, answer = line.rpartition("? ")
        pieces += [(f"{question}?", True, -1), (answer, False, 0)]
    correct = fields.one("correct", FLAG)
    episode = _from_pieces(pieces, terminated=bool(correct) or len(lines) >= _MOST_QUESTIONS)
    episode.rewards[-1] += correct
    return episode


def _from_sale(fields: Fields) -> LoggedEpisode:
    """Reads a Car Dealer dialogue. The agent is the dealer, so `buyer_info` stays out of the observations."""
    lines = [Fields(line, f"lines[{index}].") for index, line in enumerate(fields.each("lines", ANYTHING))]
    pieces: list[Piece] = []
    for is_dealers, turn in itertools.groupby(lines, lambda line: line.one("role", _ROLE).lower() != "buyer"):
        texts = [line.one("text", TEXT) for line in turn]
        if is_dealers:
            texts = [" ".join(texts)]
        pieces += [(text, is_dealers, 0.0) for text in texts]
    episode = _from_pieces(pieces, terminated=True)
    episode.rewards[-1] = _sale_reward(fields, Fields(fields.one("output", ANYTHING), "output."))
    return episode


def _sale_reward(fields: Fields, output: Fields) -> float:
    is_sold = output.one("car_bought", FLAG)
    if "msrp" not in output or (is_sold and "buy_price" not in output):
        return 0.0
    list_price = output.one("msrp", _PRICE)
    if not list_price:
        return 0.0
    budget = Fields(fields.one("buyer_info", ANYTHING), "buyer_info.").one("budget", _PRICE)
    price = output.one("buy_price", _PRICE) if is_sold else 0
    return sale_reward(is_sold, budget, list_price, price)


def _from_pieces(pieces: Iterable[Piece], terminated: bool) -> LoggedEpisode:
    """Joins the texts between two actions into one observation, and credits their rewards to the earlier action."""
    between: list[list[str]] = [[]]
    actions = []
    rewards = [0.0]
    for text, is_action, reward in pieces:
        if is_action:
            actions.append(text)
            between.append([])
            rewards.append(0.0)
        else:
            between[-1].append(text.rstrip("\n"))
        rewards[-1] += reward
    if not actions:
        raise UserError("the episode has no action of the agent's")
    if not between[-1] and not terminated:
        between[-1] = between[-2]
    observations = ["\n".join(texts) for texts in between]
    rewards = [sum(rewards[:2]), *rewards[2:]]  # what precedes the first action is credited to it
    return LoggedEpisode(observations, actions, rewards, terminated)


def _ends(dones: list[Any], name: str, last: int) -> bool:
    if any(dones[:-last]):
        raise UserError(f"the field {name} ends the episode at index {dones.index(1)}, before its last action")
    return any(dones)


# Each reader is keyed by a field that identifies its format. The first key found in a record selects the reader.
READERS: dict[str, Callable[[Fields], LoggedEpisode]] = {
    "text_history": _from_history,
    "sequence": _from_sequence,
    "from_state": _from_move,
    "in_text": _to_clone,
    "lines": _from_lines,
}
