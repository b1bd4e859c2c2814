"""TRL's environments: objects with `reset`, perhaps `get_reward`, and a public method for each tool."""

import copy
import inspect
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dopamine_lm.errors import EnvironmentCrash, UserError, described
from dopamine_lm.lm.chats import Conversation, as_plain, read_messages
from dopamine_lm.runs.stopping import waiting_for
from dopamine_lm.utils import event_loop
from dopamine_lm.writing.prompts import Row
from dopamine_lm.writing.tools.toolbox import Function

Factory = Callable[[], Any]

_CHOICE = "environment"  # the column that chooses among several factories


class Environments:
    """Makes as many of each kind as a batch needs, and uses them again for the next."""

    def __init__(self, factory: Factory | Mapping[str, Factory]) -> None:
        self._has_choice = isinstance(factory, Mapping)
        self._factories: dict[Any, Factory] = dict(factory) if isinstance(factory, Mapping) else {None: factory}
        self._pools = {name: [self._new(name)] for name in self._factories}

    @property
    def one_of_each(self) -> list[Any]:
        return [pool[0] for pool in self._pools.values()]

    def reward_functions(self) -> list[Function]:
        """Returns one for each class that has `get_reward`."""
        kinds = dict.fromkeys(type(each) for each in self.one_of_each if hasattr(each, "get_reward"))
        return [_reward_function(kind) for kind in kinds]

    def kind_of(self, row: Row) -> Any:
        name = row.get(_CHOICE) if self._has_choice else None
        if name not in self._factories:
            raise UserError(
                f"A prompt's column {_CHOICE!r} is {name!r}, and the factories are {list(self._factories)}."
            )
        return name

    def begin(self, rows: Sequence[Row]) -> list[tuple[Any, Conversation]]:
        """Returns an environment for each row, after its reset, and the prompt with what that returned."""
        taken: Counter[Any] = Counter()
        begun = []
        for row in rows:
            name = self.kind_of(row)
            pool = self._pools[name]
            if taken[name] == len(pool):
                pool.append(self._new(name))
            environment = pool[taken[name]]
            taken[name] += 1
            begun.append((environment, self._reset(environment, row)))
        return begun

    def _new(self, name: Any) -> Any:
        environment = self._factories[name]()
        if not callable(getattr(environment, "reset", None)):
            raise UserError(f"Generation.environment_factory made a {type(environment).__name__}, which has no reset.")
        return environment

    def _reset(self, environment: Any, row: Row) -> Conversation:
        prompt: Conversation = row["prompt"]
        arguments = copy.deepcopy(row | {"prompt": as_plain(prompt)})
        if self._has_choice:
            del arguments[_CHOICE]
        name = f"{type(environment).__name__}.reset"
        try:
            with waiting_for(name):
                observation = _finished(environment.reset(**arguments))
        except Exception as error:
            raise EnvironmentCrash(f"{name} raised {described(error)}") from error
        if observation is None:
            return prompt
        (seen,) = read_messages(f"The result of {name}", [{"role": "user", "content": observation}])
        *earlier, last = prompt.messages
        return prompt.with_messages([*earlier, last | {"content": last["content"] + seen["content"]}])


def tools_of(environment: Any) -> list[Function]:
    """They are listed on the class, so that no property is evaluated."""
    names = [name for name, _ in inspect.getmembers(type(environment), inspect.isfunction)]
    public = [name for name in names if not name.startswith("_") and name not in ("reset", "get_reward")]
    return [getattr(environment, name) for name in public]


def _reward_function(kind: Any) -> Function:
    def get_reward(environments: list[Any], **kwargs: Any) -> list[Any]:
        return [_finished(each.get_reward()) if type(each) is kind else None for each in environments]

    get_reward.__name__ = kind.__name__
    return get_reward


def _finished(value: Any) -> Any:
    return event_loop.started(value).result() if inspect.iscoroutine(value) else value
