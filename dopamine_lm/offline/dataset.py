"""A data set: checked and counted in one pass, and split into what trains and what is held out."""

import functools
import hashlib
import itertools
import math
import reprlib
import statistics
import types
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import pandas

from dopamine_lm.config.parts import configurable
from dopamine_lm.config.settings import report_ignored
from dopamine_lm.config.values import Decay, PositiveFraction
from dopamine_lm.envs.rows import Kind
from dopamine_lm.envs.spec import stored_spec, text_space
from dopamine_lm.errors import UserError, WarnOnce
from dopamine_lm.lm.chats import has_calls
from dopamine_lm.offline.episodes import LoggedEpisode
from dopamine_lm.offline.formats import begins_as_json, minari_dataset, read_episodes
from dopamine_lm.offline.frames import TableSource, is_table, name_of
from dopamine_lm.offline.table import Role, Table
from dopamine_lm.utils.digests import digest_of

MOST_INFERRED_ACTIONS = 2000


class Subset(NamedTuple):
    """Some of a data set's episodes."""

    chosen: np.ndarray  # a bool for each episode
    transitions: int

    @property
    def episodes(self) -> int:
        return int(self.chosen.sum())


@configurable("source")
class Dataset:
    """The data that `Runner.dataset` names. Unless that is a table, it keeps only a few numbers for each episode.

    Args:
        best_fraction: keeps this share of the episodes, by their return, and all that tie with the last one kept.
        held_out_fraction: the share of those that evaluates, when there is no environment or reward function.
        observation_columns: those of a table with a row for each step that the policy may see.
        columns: the table's own names for episode, step, action, reward, terminated and truncated.
        column_kinds: 'number', 'category' or 'text', for the columns whose cells suggest another kind.
    """

    def __init__(
        self,
        source: TableSource | Sequence[TableSource],
        best_fraction: PositiveFraction = 1.0,
        held_out_fraction: Decay = 0.1,
        observation_columns: Sequence[str] = (),
        columns: Mapping[Role, str | None] | None = None,
        column_kinds: Mapping[str, Kind] | None = None,
    ) -> None:
        self._sources: list[Any] = list(source) if isinstance(source, list | tuple) else [source]
        self.table: Table | None = None
        if (observation_columns and self._sources) or any(map(_holds_rows, self._sources)):
            self.table = Table(self._sources, observation_columns, columns or {}, column_kinds or {})
            _require_few_actions(self.table.spec.num_actions)
        else:
            report_ignored("Dataset", ["columns", "column_kinds"], "the data set is no table")
        self._best_fraction = best_fraction
        self._held_out_fraction = held_out_fraction
        self._returns: list[float] = []
        self._lengths: list[int] = []
        self._actions: set[Any] = set()
        self._unread: set[str] = set(self.table.unread if self.table else ())
        self._left_out = 0
        self._warn_once = WarnOnce()
        self.has_rewards = False  # whether any episode has
        self.without_rewards: str | None = None  # the place of the first such episode
        digest = hashlib.sha256()
        observations_digest = hashlib.sha256()
        options_digest = hashlib.sha256()
        for episode in self._as_logged():
            if learned := episode.as_learned():
                self._count(learned)
            else:
                self._left_out += 1
            if episode.chat:
                options_digest.update(ascii(episode.chat.options()).encode())
            digest.update(ascii((episode.actions, episode.rewards, episode.terminated)).encode())
            observations_digest.update(digest_of((episode.observations, episode.valid_actions)).encode())
        if not self._lengths:
            raise UserError(f"The data set {', '.join(map(name_of, self._sources))} holds no episodes to learn from.")
        if best_fraction < 1:
            self.require_rewards("Dataset.best_fraction")
        # A continued run must have the same.
        self.digests = {
            "data": digest.hexdigest(),
            "observations": observations_digest.hexdigest(),
            "tools": options_digest.hexdigest(),
        }

    def __str__(self) -> str:
        counts = f"{len(self._lengths):,} episodes and {sum(self._lengths):,} transitions"
        unread = f" Its fields {reprlib.repr(sorted(self._unread))} are not read." if self._unread else ""
        reason = "by their label or weight, or as a single step that was cut"
        left_out = f" {self._left_out:,} records are left out, {reason}." if self._left_out else ""
        table = f" {self.table}" if self.table else ""
        mean = statistics.fmean(self._returns)
        return f"The data set has {counts}, with a mean return of {mean:.5g}.{table}{unread}{left_out}"

    @property
    def is_in_memory(self) -> bool:
        """Whether it is a DataFrame, which no later process could find."""
        return isinstance(self._sources[0], pandas.DataFrame)

    @property
    def returns(self) -> Sequence[float]:
        """Those of all its episodes, or none if an episode has no reward."""
        return () if self.without_rewards else self._returns

    @property
    def mean_length(self) -> float:
        return statistics.fmean(self._lengths)

    @property
    def is_of_text(self) -> bool:
        return next(self._episodes()).is_of_text

    def require_rewards(self, user: str) -> None:
        if self.without_rewards:
            raise UserError(f"{self.without_rewards}: the record has no reward, which {user} needs.")

    def split(self, holds_out: bool) -> tuple[Subset, Subset]:
        """Returns the training episodes and the held-out ones, which are evenly spaced and the same for every seed."""
        returns = np.array(self._returns)
        best_count = max(1, math.ceil(round(self._best_fraction * len(returns), 6)))
        kept = returns >= np.sort(returns)[-best_count]
        held_out_fraction = self._held_out_fraction if holds_out else 0.0
        due = np.floor(np.cumsum(kept) * held_out_fraction + 1e-9)
        held_out = np.diff(due, prepend=0) > 0
        return self.subset(kept & ~held_out), self.subset(held_out)

    def subset(self, chosen: np.ndarray) -> Subset:
        """Takes a bool for each episode."""
        return Subset(chosen, int(np.array(self._lengths)[chosen].sum()))

    def kept_episodes(self) -> Iterator[LoggedEpisode]:
        """Yields those that train and those that are held out."""
        return self.episodes(self.split(holds_out=False)[0])

    def episodes(self, share: Subset) -> Iterator[LoggedEpisode]:
        count = 0
        for count, episode in enumerate(self._episodes(), start=1):
            if count > len(self._lengths) or len(episode.actions) != self._lengths[count - 1]:
                raise UserError(f"{episode.place}: the data set changed while it was read.")
            if share.chosen[count - 1]:
                yield episode
        if count < len(self._lengths):
            raise UserError("The data set grew shorter while it was read.")

    @functools.cached_property
    def action_texts(self) -> tuple[str, ...]:
        """All the data's actions, which are on offer at every step of an episode that lists no valid actions."""
        if len(self._actions) > MOST_INFERRED_ACTIONS:
            raise UserError(
                f"The data set has over {MOST_INFERRED_ACTIONS:,} distinct actions and no valid_actions to choose "
                "among. Add that field, or learn to write the actions, with dialogue/ilql.gin."
            )
        return tuple(sorted({action.strip() for action in self._actions if isinstance(action, str)}))

    def spaces(self) -> Any:
        """Infers the spaces for a run without an environment, from the first observation and the actions' range."""
        if self.table:
            return self.table.spec_beside(stored_spec.get())
        if (declared := minari_dataset(self._sources[0])) is not None:
            return declared
        first = next(self._episodes())
        observation = first.observations[0]
        if isinstance(first.actions[0], list):
            raise UserError(f"{first.place}: actions[0] is a list. MultiDiscrete actions need create_environment.name.")
        is_text = isinstance(observation, str) or first.is_of_text
        try:
            shape = None if is_text else np.array(observation, np.float32).shape
        except (TypeError, ValueError, OverflowError):
            raise UserError(
                f"{first.place}: observations[0] is neither a string nor an array of numbers. "
                "Other kinds need create_environment.name."
            ) from None
        observation_space: gymnasium.Space = (
            text_space() if shape is None else gymnasium.spaces.Box(-np.inf, np.inf, shape)
        )
        if getattr(observation, "dtype", None) == np.uint8:  # only a file of arrays can say so
            observation_space = gymnasium.spaces.Box(0, 255, shape, np.uint8)
        return types.SimpleNamespace(
            observation_space=observation_space,
            action_space=text_space() if isinstance(first.actions[0], str) else self._numbered_actions(),
        )

    def _numbered_actions(self) -> gymnasium.spaces.Discrete:
        numbers = [int(action) for action in self._actions if not isinstance(action, str)]
        start = min(0, *numbers)
        if max(numbers) - start >= MOST_INFERRED_ACTIONS:
            raise UserError(
                f"The data set's actions run from {min(numbers)} to {max(numbers)}. "
                f"Over {MOST_INFERRED_ACTIONS:,} need create_environment.name."
            )
        return gymnasium.spaces.Discrete(max(numbers) - start + 1, start=start)

    def _count(self, episode: LoggedEpisode) -> None:
        if episode.chat and not episode.chat.tools and any(map(has_calls, episode.replies())):
            self._warn_once(f"{episode.place}: the chat has calls but no field tools, so it offers none.", "tools")
        self._returns.append(sum(episode.logged_rewards))
        self._lengths.append(len(episode.actions))
        self._unread.update(episode.unread_fields)
        self.has_rewards |= episode.has_rewards
        if not episode.has_rewards:
            self.without_rewards = self.without_rewards or episode.place
        if len(self._actions) <= MOST_INFERRED_ACTIONS:
            offers = () if isinstance(episode.actions[0], str) else episode.valid_actions or ()
            self._actions.update(each for each in itertools.chain(episode.actions, *offers) if type(each) is not list)

    def _episodes(self) -> Iterator[LoggedEpisode]:
        return filter(None, map(LoggedEpisode.as_learned, self._as_logged()))

    def _as_logged(self) -> Iterator[LoggedEpisode]:
        if self.table:
            return self.table.steps.episodes()
        return itertools.chain.from_iterable(map(read_episodes, self._sources))


def _holds_rows(source: TableSource) -> bool:
    """Episodes in JSON are read whatever their file's name."""
    return is_table(source) and (isinstance(source, pandas.DataFrame) or not begins_as_json(Path(source).expanduser()))


def _require_few_actions(count: int) -> None:
    if count > MOST_INFERRED_ACTIONS:
        raise UserError(
            f"The table has {count:,} distinct actions, and may have {MOST_INFERRED_ACTIONS:,}. Each needs rows of its "
            "own to be judged by, so round amounts to a few levels."
        )


# The data set of the agent that is being built. The user's create_agent_fn lies between the source and the task.
logs_of_the_run: ContextVar[Dataset | None] = ContextVar("logs_of_the_run", default=None)
