"""Gives `Chat` what a run's logs, or the run that it starts from, say. So a clone reads the same tokens in play."""

from collections.abc import Iterable

import gin

from dopamine_lm.config import state
from dopamine_lm.config.binding import inherit
from dopamine_lm.lm.chats import is_system, reasoning_of
from dopamine_lm.offline.dataset import Dataset
from dopamine_lm.offline.episodes import LoggedEpisode


def set_chat_defaults(logs: Dataset | None) -> None:
    """A value that the user bound stays."""
    earlier = state.resumed or state.started_from
    defaults = {name: value for name, value in earlier.items() if name.startswith("Chat.") and value != "None"}
    if logs and not state.resumed:
        defaults |= _of_logs(logs.kept_episodes())
    with gin.unlock_config():
        inherit(defaults, "the run's data")


def _of_logs(episodes: Iterable[LoggedEpisode]) -> dict[str, str]:
    defaults: dict[str, str] = {}
    system_prompts: set[str | None] = set()
    for episode in episodes:
        if episode.chat is None:
            return defaults
        first = episode.chat.messages[0]
        if len(system_prompts) < 2:
            system_prompts.add(first["content"] if is_system(first) else None)
        if any(map(reasoning_of, episode.replies())):
            defaults["Chat.separates_reasoning"] = "True"
    if len(system_prompts) == 1 and None not in system_prompts:
        defaults["Chat.system_prompt"] = repr(system_prompts.pop())
    return defaults
