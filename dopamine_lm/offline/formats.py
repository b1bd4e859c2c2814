"""Reads logged episodes from our files, LMRL-Gym's, arrays or Minari."""

import dataclasses
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from dopamine_lm.errors import UserError, import_extra, located
from dopamine_lm.lm.chat_formats import public_chat
from dopamine_lm.lm.chats import Conversation, Message, as_reply, read_conversation, read_messages, read_options
from dopamine_lm.offline import lmrl
from dopamine_lm.offline.arrays import read_arrays
from dopamine_lm.offline.episodes import (
    ACTION,
    ANYTHING,
    FIRST_THAT_FITS,
    FLAG,
    NUMBER,
    TEXT,
    Fields,
    Kind,
    LoggedEpisode,
    list_of,
)
from dopamine_lm.utils.json_files import read_records
from dopamine_lm.utils.text_files import require_not_binary

Source = str | os.PathLike[str]

_MINARI = "minari:"
_WHAT_WE_READ = (
    "Runner.dataset reads CSV, Parquet, JSON Lines and JSON, gzipped or not, .npz, a DataFrame and 'minari:ID' "
    "(docs/reference/offline.md)."
)
_TEXT_OR_LIST = Kind("a string or a list of messages", str | list)
_OFFER = Kind(
    "a list of strings or of whole numbers", Annotated[list_of(int) | list_of(str) | list_of(list), FIRST_THAT_FITS]
)


def read_episodes(source: Source) -> Iterator[LoggedEpisode]:
    path = Path(source).expanduser()
    if path.suffix.lower() == ".npz" and not begins_as_json(path):
        return read_arrays(path).episodes()
    minari = minari_dataset(source)
    records = _from_file(path) if minari is None else _records(minari)
    return lmrl.whole_games(itertools.starmap(_placed_episode, records))


def _from_file(path: Path) -> Iterator[tuple[str, Any]]:
    """JSON is read whatever the file's name, which is used only to explain a file that does not begin as JSON."""
    records = read_records(path, "data set", lmrl.is_step)
    try:
        first = list(itertools.islice(records, 1))
    except UserError:
        require_not_binary(path, "data set", _WHAT_WE_READ)
        raise
    return itertools.chain(first, records)


def begins_as_json(path: Path) -> bool:
    """Whether the file's first record is an object or a list. A quoted or numbered header is a JSON value too."""
    try:
        _, record = next(read_records(path, "data set", lmrl.is_step))
    except (UserError, StopIteration):
        return False
    return isinstance(record, dict | list)


def _placed_episode(place: str, record: Any) -> LoggedEpisode:
    with located(place):
        if isinstance(record, list):
            return dataclasses.replace(lmrl.from_steps(record), place=place)
        fields = Fields(record)
        episode = _episode(fields)
        if episode.is_completion and fields.whole().get("label") in (False, True):  # as TRL's unpaired preferences
            episode.is_rejected = not fields.one("label", FLAG)
        return dataclasses.replace(episode, place=place, unread_fields=fields.unread)


def _episode(fields: Fields) -> LoggedEpisode:
    if "observations" in fields or "actions" in fields:
        return _from_ours(fields)
    if "chosen" in fields and "rejected" in fields and not ("completion" in fields or "messages" in fields):
        raise UserError(
            "the record is a pair of chosen and rejected, and we learn from rewards. Write a record for each of the "
            "two, as a completion with the reward 1 or 0. To copy the chosen one, name it completion"
        )
    if "completion" in fields or ("prompt" in fields and "messages" not in fields):
        return _from_completion(fields)
    for mark, read in lmrl.READERS.items():
        if mark in fields:
            return read(fields)
    if "messages" in fields:
        messages = read_messages("messages", fields.one("messages", ANYTHING))
        return _from_chat(read_options(fields.whole()), messages, fields)
    if public := public_chat(fields.whole()):
        fields.unread -= set(public.fields)
        return _from_chat(read_options(fields.whole()), public.messages, fields)
    raise UserError(
        f"the fields {fields} are of no format that we read. An episode has observations, actions, rewards and "
        "terminated; a completion has prompt, completion and reward; a chat has messages. If each record is a "
        "step, name what the policy may see in Dataset.observation_columns"
    )


def _from_completion(fields: Fields) -> LoggedEpisode:
    prompt = fields.one("prompt", _TEXT_OR_LIST)
    completion = fields.one("completion", _TEXT_OR_LIST)
    if isinstance(prompt, str):
        return _with_reward([prompt, ""], [fields.one("completion", TEXT)], fields)
    replies = [as_reply(completion)] if isinstance(completion, str) else completion
    return _from_chat(read_conversation("prompt", prompt, fields.whole()), read_messages("completion", replies), fields)


def _from_chat(context: Conversation, messages: list[Message], fields: Fields) -> LoggedEpisode:
    """The assistant's messages after the context are the actions, except one that opens the chat."""
    fields.unread -= {"tools", "functions", "chat_template_kwargs"}
    observations = [list(context.messages)]
    actions = []
    for message in messages:
        if message["role"] == "assistant" and observations[0]:
            if message.get("weight") not in (None, 0, 1):
                raise UserError(f"a reply's weight should be 0 or 1, and is {message['weight']!r}")
            actions.append(message["content"])
            observations.append([])
        observations[-1].append(message)
    if not actions:
        raise UserError("the chat has no reply of the assistant to learn from")
    is_prefilled = context.is_prefilled and len(observations[0]) == len(context.messages)
    chat = dataclasses.replace(context, messages=observations[0], is_prefilled=is_prefilled)
    return dataclasses.replace(_with_reward(observations, actions, fields), chat=chat)


def _with_reward(observations: list[Any], actions: list[str], fields: Fields) -> LoggedEpisode:
    """A `reward` belongs to the last reply. A chat may also have `rewards`, or a `reward` in the replies' messages."""
    given = []
    if "reward" in fields:
        given.append([0.0] * (len(actions) - 1) + [fields.one("reward", NUMBER)])
    if not isinstance(observations[0], str):
        replies = [Fields(messages[0], "messages.") for messages in observations[1:]]
        if any("reward" in reply for reply in replies):
            given.append([reply.one("reward", NUMBER) if "reward" in reply else 0.0 for reply in replies])
        others = [message for messages in observations for message in messages if message["role"] != "assistant"]
        if any(message.get("reward") for message in others):
            raise UserError("only an assistant's message can have a reward")
        if "rewards" in fields:
            given.append(fields.each("rewards", NUMBER, len(actions)))
    if len(given) > 1:
        raise UserError(
            "the chat has its rewards in more than one place. Keep reward, rewards or those in the messages"
        )
    logged = given[0] if given else [0.0] * len(actions)
    rewards = [float(reward) or 0.0 for reward in logged]  # never -0.0
    return LoggedEpisode(observations, actions, rewards, terminated=True, has_rewards=bool(given), is_completion=True)


def _from_ours(fields: Fields) -> LoggedEpisode:
    actions = fields.each("actions", ACTION)
    if not actions:
        raise UserError("the field actions is empty")
    return LoggedEpisode(
        observations=fields.each("observations", ANYTHING, len(actions) + 1),
        actions=actions,
        rewards=list(map(float, fields.each("rewards", NUMBER, len(actions)))),
        terminated=bool(fields.one("terminated", FLAG)),
        valid_actions=fields.each("valid_actions", _OFFER, len(actions) + 1) if "valid_actions" in fields else None,
    )


def minari_dataset(source: Source) -> Any:
    """Returns None for a file."""
    if not (isinstance(source, str) and source.startswith(_MINARI)):
        return None
    try:
        return import_extra("minari", "minari").load_dataset(source.removeprefix(_MINARI))
    except (FileNotFoundError, ValueError, ImportError) as error:
        raise UserError(f"Runner.dataset, {source!r}: {error}") from None


def _records(dataset: Any) -> Iterator[tuple[str, Any]]:
    for episode in dataset.iterate_episodes():
        record = {
            "observations": list(_by_step(episode.observations)),
            "actions": [action.tolist() if hasattr(action, "tolist") else action for action in episode.actions],
            "rewards": episode.rewards.tolist(),
            "terminated": bool(episode.terminations[-1:].any()),
        }
        if isinstance(episode.infos, dict) and (masks := episode.infos.get("action_mask")) is not None:
            first_action = int(getattr(dataset.action_space, "start", 0))
            record["valid_actions"] = [(np.flatnonzero(mask) + first_action).tolist() for mask in masks]
        yield f"{_MINARI}{dataset.id}, episode {episode.id}", record


def _by_step(column: Any) -> Iterator[Any]:
    """Minari keeps a Dict or Tuple observation as a column for each part."""
    if isinstance(column, dict):
        steps = _by_step(tuple(column.values()))
        return (dict(zip(column, parts, strict=True)) for parts in steps)
    if isinstance(column, tuple):
        return zip(*map(_by_step, column), strict=True)
    return iter(column)
