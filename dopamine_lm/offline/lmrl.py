"""The records of LMRL-Gym's data files (Abdulhai et al. 2023)."""

from collections.abc import Callable, Iterable
from typing import Any

from dopamine_lm.errors import UserError
from dopamine_lm.offline.episodes import ANYTHING, FLAG, NUMBER, TEXT, Fields, Kind, LoggedEpisode

Piece = tuple[str, bool, float]  # a text, whether it is the agent's, and the reward that comes with it

_PAIR = Kind(
    "[text, is_action]",
    lambda value: type(value) is list and len(value) == 2 and TEXT.fits(value[0]) and FLAG.fits(value[1]),
)
_QUESTION = Kind('a question and its answer, parted by "? "', lambda value: TEXT.fits(value) and "? " in value)
_ROLE = Kind("Dealer or Buyer", lambda value: TEXT.fits(value) and value.lower() in ("dealer", "buyer"))


def is_step(item: Any) -> bool:
    return isinstance(item, dict) and "state" in map(str.lower, item)


def from_steps(record: list[Any]) -> LoggedEpisode:
    """The maze with position, and chess."""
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
    """The walls-only maze has a reward for each text, and Text-Nav one for each action."""
    texts = fields.each("text_history", TEXT)
    rewards = fields.each("rewards", NUMBER, len(texts), len(texts) // 2)
    dones, from_last_action = fields.each("dones", FLAG, len(rewards)), 1 + len(texts) % 2
    if len(rewards) < len(texts):
        rewards, from_last_action = [rewards[index // 2] if index % 2 else 0 for index in range(len(texts))], 1
    pieces = [(text, index % 2 == 1, rewards[index]) for index, text in enumerate(texts)]
    return _from_pieces(pieces, _ends(dones, "dones", from_last_action))


def _from_sequence(fields: Fields) -> LoggedEpisode:
    """Wordle."""
    sequence = fields.each("sequence", _PAIR)
    rewards = [0, *fields.each("reward", NUMBER, max(len(sequence) - 1, 0))]
    pieces = [(text, bool(is_action), reward) for (text, is_action), reward in zip(sequence, rewards, strict=False)]
    return _from_pieces(pieces, bool(fields.one("done", FLAG)))


def _from_pair(state: str, action: str) -> Callable[[Fields], LoggedEpisode]:
    """Chess positions, each with a move to clone."""
    return lambda fields: LoggedEpisode(
        [fields.one(state, TEXT), ""], [fields.one(action, TEXT)], [0.0], terminated=True, has_rewards=False
    )


def _from_questions(fields: Fields) -> LoggedEpisode:
    """Twenty Questions and Guess My City. A question costs 1, but for a right last one. `word` is the secret."""
    pieces: list[Piece] = []
    for line in fields.each("lines", _QUESTION):
        question, _, answer = line.rpartition("? ")
        pieces += [(f"{question}?", True, -1), (answer, False, 0)]
    episode = _from_pieces(pieces, terminated=True)
    episode.rewards[-1] += fields.one("correct", FLAG)
    return episode


def _from_sale(fields: Fields) -> LoggedEpisode:
    """Car Dealer. The agent is the dealer, who does not know `buyer_info`, and earns the price over the list price."""
    lines = [Fields(line, f"lines[{index}].") for index, line in enumerate(fields.each("lines", ANYTHING))]
    pieces = [(line.one("text", TEXT), line.one("role", _ROLE).lower() == "dealer", 0.0) for line in lines]
    episode, output = _from_pieces(pieces, terminated=True), Fields(fields.one("output", ANYTHING), "output.")
    if output.one("car_bought", FLAG) and "buy_price" in output and "msrp" in output:
        price = Kind("a number of 1 or more", lambda value: NUMBER.fits(value) and value >= 1)
        episode.rewards[-1] = output.one("buy_price", NUMBER) / output.one("msrp", price)
    return episode


def _from_pieces(pieces: Iterable[Piece], terminated: bool) -> LoggedEpisode:
    """The texts between two actions are one observation, and their rewards are the first action's."""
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


# By a field that marks the format. The first that a record has decides.
READERS: dict[str, Callable[[Fields], LoggedEpisode]] = {
    "text_history": _from_history,
    "sequence": _from_sequence,
    "from_state": _from_pair("from_state", "action"),
    "in_text": _from_pair("in_text", "out_text"),
    "output": _from_sale,
    "lines": _from_questions,
}
