"""A table with a row for each step: which column is which, what the rows' order is, and where episodes end."""

import functools
import reprlib
from collections.abc import Mapping, Sequence
from typing import Literal, get_args

import numpy as np
import pandas

from dopamine_lm.envs.actions import ActionName
from dopamine_lm.envs.rows import Column, Kind, row_layout
from dopamine_lm.envs.spec import EnvSpec
from dopamine_lm.errors import UserError, did_you_mean, warn
from dopamine_lm.offline import cells
from dopamine_lm.offline.frames import TableSource, name_of, read_frame, with_plain_types
from dopamine_lm.offline.steps import StepLog

Role = Literal["episode", "step", "action", "reward", "terminated", "truncated"]

_NAMES: dict[Role, tuple[str, ...]] = {
    "episode": ("episode", "episode_id"),
    "step": ("step", "timestep", "timestamp"),
    "action": ("action", "actions"),
    "reward": ("reward", "rewards"),
    "terminated": ("terminated", "terminal", "terminals", "done", "dones"),
    "truncated": ("truncated", "timeout", "timeouts"),
}
_EPISODE_AND_STEP = ("episode", "step")


class Table:
    """Reads and checks the rows of one or more tables. The arguments are those of `Dataset`."""

    def __init__(
        self,
        sources: Sequence[TableSource],
        observation_columns: Sequence[str],
        columns: Mapping[Role, str | None],
        column_kinds: Mapping[str, Kind],
    ) -> None:
        self._observed = list(observation_columns)
        self._following = [f"next_{name}" for name in observation_columns]
        self._mapped = columns
        self._roles: dict[Role, str] = {}  # the column of each that the table has
        self.unread: set[str] = set()
        self.frame = with_plain_types(pandas.concat(map(self._used_columns, sources)))  # as it came
        self._kinds = self._kinds_of_columns(column_kinds)
        of_numbers = [self.frame[name] for name, kind in self._kinds.items() if kind == "number"]
        self._decimal_commas = cells.have_decimal_commas([*of_numbers, self.frame[self._roles["reward"]]])
        self._rows, episodes = self._in_order()
        self.steps = self._steps(episodes)

    def __str__(self) -> str:
        kinds = {kind: [name for name in self._observed if self._kinds[name] == kind] for kind in get_args(Kind)}
        read = "; ".join(f"{', '.join(names)} as {kind}" for kind, names in kinds.items() if names)
        return f"It is read with {read}; and with the actions {reprlib.repr(self.spec.action_names)}."

    @functools.cached_property
    def spec(self) -> EnvSpec:
        """The spaces of a policy that takes these columns, and answers with one of the logged actions."""
        layout = row_layout([self._described(place, name) for place, name in enumerate(self._observed)])
        actions: list[ActionName] = sorted(set(self.steps.actions.tolist()) - {None})
        return EnvSpec(layout, len(actions), first_action=0, action_names=actions)

    def spec_beside(self, stored: EnvSpec | None) -> EnvSpec:
        """Stored weights read these columns by their own run's categories and actions."""
        columns = stored.layout.get("columns", ()) if stored else ()
        return stored if stored and [column["name"] for column in columns] == self._observed else self.spec

    # Finding the columns.

    def _used_columns(self, source: TableSource) -> pandas.DataFrame:
        wanted = [*self._observed, *filter(None, self._mapped.values()), *_NAMES["action"], *_NAMES["reward"]]
        frame = read_frame(source, {name.lower() for name in wanted})
        header = _Header(list(frame.columns), name_of(source))
        if not self._observed:
            raise UserError(f"{header}. Name those that the policy may see in Dataset.observation_columns.")
        roles = self._roles_in(header)
        if self._roles and roles.keys() != self._roles.keys():
            raise UserError(f"{header}, and the first table has {', '.join(self._roles)} among its own.")
        self._roles = self._roles or roles
        used = {name: header.one(name, "Dataset.observation_columns") for name in self._observed}
        if seen := [name for role, name in roles.items() if role not in _EPISODE_AND_STEP and name in used.values()]:
            raise UserError(f"Dataset.observation_columns has {seen[0]!r}, which is not known when the policy acts.")
        following = {name: found for name in self._following if (found := header.find(name))}
        if len(following) == len(self._following):
            used |= following
        used |= {self._roles[role]: name for role, name in roles.items()}
        self.unread |= set(frame.columns) - {*used.values(), ""}
        return frame[list(used.values())].set_axis(list(used), axis="columns")

    def _roles_in(self, header: "_Header") -> dict[Role, str]:
        roles: dict[Role, str] = {}
        given = {name.lower() for name in self._mapped.values() if name}
        for role, names in _NAMES.items():
            if mapped := self._mapped.get(role):
                roles[role] = header.one(mapped, "Dataset.columns")
            elif role not in self._mapped:
                found = [header.find(name) for name in names if name not in given]
                if first := next(filter(None, found), None):
                    roles[role] = first
        for role in ("action", "reward"):
            if role not in roles:
                raise UserError(f"{header}. Say which holds the {role}: Dataset.columns = {{{role!r}: 'its name'}}.")
        if not roles.keys() & {"episode", "terminated", "truncated"}:
            raise UserError(
                f"{header}, and none says where an episode ends. Name its episode, terminated or truncated in "
                "Dataset.columns. If each decision stands alone, add a column terminated that is true in every row."
            )
        return roles

    def _kinds_of_columns(self, given: Mapping[str, Kind]) -> dict[str, Kind]:
        action = self._roles["action"]
        kinds = {name: cells.kind_of(self.frame[name]) for name in self._observed}
        kinds[action] = cells.kind_of_actions(self.frame[action])
        header = _Header(list(kinds), "The observation, with the action,")
        return kinds | {header.one(name, "Dataset.column_kinds"): kind for name, kind in given.items()}

    # Making episodes of the rows.

    def _in_order(self) -> tuple[pandas.DataFrame, np.ndarray]:
        """Returns the rows episode after episode, and a number for the episode of each. None spans two files."""
        frame = self.frame
        episodes = frame.index.codes[0].astype(np.int64) * len(frame)
        if "episode" in self._roles:
            episodes += pandas.factorize(cells.names(frame[self._roles["episode"]]))[0]
        # Without episodes, a count of steps may begin again at any row.
        is_timed = "step" in self._roles and ("episode" in self._roles or "step" in self._mapped)
        times = cells.times(frame[self._roles["step"]]) if is_timed else np.arange(len(frame))
        order = np.lexsort([times, episodes])
        rows = frame.iloc[order]
        if is_timed:
            is_new = (np.diff(episodes[order], prepend=-1) != 0) | (np.diff(times[order], prepend=-1) != 0)
            advice = "If the rows are in order as they are, set Dataset.columns = {'step': None}"
            cells.require(rows[self._roles["step"]], is_new, f"stands twice in one episode. {advice}")
        return rows, episodes[order]

    def _steps(self, episodes: np.ndarray) -> StepLog:
        rows = self._rows
        has_action = ~cells.is_empty(rows[self._roles["action"]])
        terminated, is_last = self._endings(episodes, has_action)
        observations = self._observations(self._observed, np.ones(len(rows), bool))
        next_observations = None
        if set(self._following) <= set(rows.columns):
            goes_on = has_action & ~terminated
            next_observations = observations.copy()
            next_observations[goes_on] = self._observations(self._following, goes_on)
        rewards = self._rewards(has_action, terminated)
        if not self._roles.keys() & {"terminated", "truncated"}:
            _warn_of_no_endings(rewards, is_last & has_action)
        place = functools.partial(cells.place_of, rows.index)
        return StepLog(observations, next_observations, self._actions(has_action), rewards, terminated, is_last, place)

    def _endings(self, episodes: np.ndarray, has_action: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns for each row whether its episode has truly ended there, and whether it is its episode's last."""
        is_followed = np.append(episodes[1:] == episodes[:-1], False)
        terminated = self._flags("terminated", has_action, is_followed)
        truncated = self._flags("truncated", has_action, is_followed)
        if self._roles.get("terminated", "").lower().startswith("done"):  # Gym's flag stands for both
            terminated &= ~truncated
        if "episode" in self._roles and "terminated" in self._roles:
            complaint = "ends the episode, which has later rows. Give each episode its own name, and its rows in order"
            cells.require(self._rows[self._roles["terminated"]], ~(terminated & is_followed), complaint)
        is_last = terminated | truncated | ~is_followed
        is_first = np.roll(is_last, 1)
        cells.require_filled(self._rows[self._roles["action"]], may_be_empty=is_last & ~is_first)
        return terminated, is_last

    def _flags(self, role: Role, has_action: np.ndarray, is_followed: np.ndarray) -> np.ndarray:
        """Where a row without an action closes the episode, a flag just before it moves there."""
        flags = np.zeros(len(self._rows), bool)
        if role in self._roles:
            column = self._rows[self._roles[role]]
            is_given = has_action | ~cells.is_empty(column)
            flags[is_given] = cells.flags(column[is_given])
        moves = flags & has_action & is_followed & ~np.roll(has_action, -1)
        return (flags & ~moves) | np.roll(moves, 1)

    # Reading the cells.

    def _observations(self, names: list[str], chosen: np.ndarray) -> np.ndarray:
        """Returns records, with a field for each of these columns."""
        kinds = [self._kinds[name] for name in self._observed]
        fields = [self._values(self._rows[name][chosen], kind) for name, kind in zip(names, kinds, strict=True)]
        records = np.empty(chosen.sum(), [("", field.dtype, field.shape[1:]) for field in fields])
        for place, field in enumerate(fields):
            records[f"f{place}"] = field  # as NumPy names the fields
        return records

    def _values(self, column: pandas.Series, kind: Kind) -> np.ndarray:
        if kind == "number":
            return cells.numbers(column, self._decimal_commas)
        return cells.categories(column) if kind == "category" else cells.texts(column).to_numpy(object)

    def _actions(self, has_action: np.ndarray) -> np.ndarray:
        name = self._roles["action"]
        values = self._values(self._rows[name][has_action], self._kinds[name])
        if values.ndim > 1:
            raise UserError(f"The column {name!r} holds lists, and an action is one number or one name.")
        are_whole = values.dtype == float and (values % 1 == 0).all() and np.abs(values).max() < 2**53
        actions = np.full(len(has_action), None)
        actions[has_action] = values.astype(np.int64) if are_whole else values
        return actions

    def _rewards(self, has_action: np.ndarray, terminated: np.ndarray) -> np.ndarray:
        """A row without an action may hold the outcome of an episode that has ended."""
        column = self._rows[self._roles["reward"]]
        is_given = has_action | ~cells.is_empty(column)
        values = cells.numbers(column[is_given], self._decimal_commas)
        if values.ndim > 1:
            raise UserError(f"The column {column.name!r} holds lists, and a reward is one number.")
        rewards = np.zeros(len(column))
        rewards[is_given] = values
        cells.require(column, has_action | terminated | (rewards == 0), "has no action in its row")
        return rewards

    def _described(self, place: int, name: str) -> Column:
        logged = [each for each in (self.steps.observations, self.steps.next_observations) if each is not None]
        values = np.concatenate([records[f"f{place}"] for records in logged])
        column = Column(name=name, kind=self._kinds[name])
        if column["kind"] == "number":
            column["shape"] = list(values.shape[1:])
        elif column["kind"] == "category":
            categories = sorted(set(values))
            if len(categories) > cells.MOST_CATEGORIES:
                raise UserError(f"{name!r} has {len(categories):,} categories, and may have {cells.MOST_CATEGORIES:,}.")
            column["categories"] = {category: index for index, category in enumerate(categories)}
        return column


class _Header:
    """A table's names of columns, in any letter case."""

    def __init__(self, names: list[str], table: str) -> None:
        self._names = names
        self._table = table

    def __str__(self) -> str:
        return f"{self._table} has the columns {', '.join(filter(None, self._names))[:1000]}"

    def find(self, name: str) -> str | None:
        exact = [each for each in self._names if each == name]
        found = exact or [each for each in self._names if each.lower() == name.lower()]
        if len(found) > 1:
            raise UserError(f"{self._table} has two columns named {name!r}.")
        return found[0] if found else None

    def one(self, name: str, setting: str) -> str:
        found = self.find(name)
        if found is None:
            raise UserError(f"{setting} names {name!r}.{did_you_mean(name, self._names)} {self}.")
        return found


def _warn_of_no_endings(rewards: np.ndarray, is_last: np.ndarray) -> None:
    problem = "The table has no column terminated, done or truncated, so every episode counts as cut short"
    advice = "Add one, or name it in Dataset.columns."
    if rewards[is_last].any() and not rewards[~is_last].any():
        raise UserError(f"{problem}, and its last row's reward, the only one, could not be learned. {advice}")
    warn(f"{problem}, and as going on after its last row. If some truly end, that is wrong. {advice}")
