"""Converts the records of LMRL-Gym's data files (Abdulhai et al. 2023) into episodes."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from dopamine_lm.errors import UserError
from dopamine_lm.games.car_dealer import sale_reward
from dopamine_lm.offline.episodes import ANYTHING, FLAG, NUMBER, TEXT, Fields, Kind, LoggedEpisode

Piece = tuple[str, bool, float]  # a text, whether it is the agent's action, and its reward

_PAIR = Kind(
    "[text, is_action]",
    lambda value: type(value) is list and len(value) == 2 and TEXT.fits(value[0]) and FLAG.fits(value[1]),
)
_QUESTION = Kind('a question and its answer, parted by "? "', lambda value: TEXT.fits(value) and "? " in value)
_ROLE = Kind(
    "Dealer, Seller or Buyer", lambda value: TEXT.fits(value) and value.lower() in ("dealer", "seller", "buyer")
)
_PRICE = Kind("0, or a number of 1 or more", lambda value: NUMBER.fits(value) and (value == 0 or value >= 1))
_MOST_QUESTIONS = 20


def is_step(item: Any) -> bool:
    return isinstance(item, dict) and "state" in map(str.lower, item)


def from_steps(record: list[Any]) -> LoggedEpisode:
    """Reads a list of steps, the format of the fully observed maze and of chess."""
    steps = [Fields(step, f"[{index}].") for index, step in enumerate(record)]
    if not steps:
        raise UserError("the list has no steps")
    states = [step.one("state", TEXT) for step in steps]
    return LoggedEpisode(
        [*states, steps[-1].one("next_state", TEXT) if "next_state" in steps[-1] else states[-1]],
        [step.one("action", TEXT) for step in steps],
        [float(step.one("reward", NUMBER)) for step in steps],
        _ends([step.one("done", FLAG) for step in steps], "done", last=1),
    )


def _from_history(fields: Fields) -> LoggedEpisode:
    """Reads a text history. The walls-only maze logs a reward for each text, and Text-Nav one for each action."""
    texts = fields.each("text_history", TEXT)
    rewards = fields.each("rewards", NUMBER, len(texts), len(texts) // 2)
    dones, from_last_action = fields.each("dones", FLAG, len(rewards)), 1 + len(texts) % 2
    if len(rewards) < len(texts):
        rewards, from_last_action = [rewards[index // 2] if index % 2 else 0 for index in range(len(texts))], 1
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
            game.terminated, game.next_record_follows = episode.terminated, episode.next_record_follows
        else:
            yield from [game] if game else []
            game = episode
        if not game.next_record_follows:
            yield game
            game = None
    yield from [game] if game else []


def _to_clone(fields: Fields, state: str = "in_text", action: str = "out_text") -> LoggedEpisode:
    """Reads a chess position and its move as a one-step episode without rewards, for behaviour cloning."""
    return LoggedEpisode([fields.one(state, TEXT), ""], [fields.one(action, TEXT)], [0.0], True, has_rewards=False)


def _from_move(fields: Fields) -> LoggedEpisode:
    """Reads one move of a chess game. A record with neither `reward` nor `done` is usable only for cloning."""
    if not ("reward" in fields or "done" in fields):
        return _to_clone(fields, "from_state", "action")
    state, done = fields.one("from_state", TEXT), bool(fields.one("done", FLAG))
    after = [fields.one(name, TEXT) for name in ("next_state", "to_state") if name in fields]
    observations, reward = [state, [*after, "" if done else state][0]], float(fields.one("reward", NUMBER))
    move = LoggedEpisode(observations, [fields.one("action", TEXT)], [reward], done)
    move.is_move, move.next_record_follows = True, not (done or after)
    return move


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
        pieces += [(text, is_dealers, 0.0) for text in ([" ".join(texts)] if is_dealers else texts)]
    episode = _from_pieces(pieces, terminated=True)
    episode.rewards[-1] = _sale_reward(fields, Fields(fields.one("output", ANYTHING), "output."))
    return episode


def _sale_reward(fields: Fields, output: Fields) -> float:
    is_sold = output.one("car_bought", FLAG)
    if (
        "msrp" not in output
        or (is_sold and "buy_price" not in output)
        or not (list_price := output.one("msrp", _PRICE))
    ):
        return 0.0
    budget = Fields(fields.one("buyer_info", ANYTHING), "buyer_info.").one("budget", _PRICE)
    return sale_reward(is_sold, budget, list_price, output.one("buy_price", _PRICE) if is_sold else 0)


def _from_pieces(pieces: Iterable[Piece], terminated: bool) -> LoggedEpisode:
    """Joins the texts between two actions into one observation, and credits their rewards to the earlier action."""
    between: list[list[str]] = [[]]
    actions, rewards = [], [0.0]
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
    between[-1] = between[-1] or ([] if terminated else between[-2])
    return LoggedEpisode(["\n".join(texts) for texts in between], actions, [sum(rewards[:2]), *rewards[2:]], terminated)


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
