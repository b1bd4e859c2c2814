"""A house in which to put stale food in the fridge, after LMRL-Gym's Text-Nav."""

import functools
from collections.abc import Callable
from typing import Any

import gymnasium

from dopamine_lm.envs.spec import text_space
from dopamine_lm.games.common import Info, Start, Step, pick, require_offered

_TASK = "Put the stale food from the table in the living room into the fridge in the kitchen, and close the fridge."
_EXITS = {
    "backyard": {"east": "kitchen"},
    "bathroom": {"north": "bedroom", "west": "office"},
    "bedroom": {"south": "bathroom", "west": "living room"},
    "dining room": {"east": "living room", "west": "kitchen"},
    "garden": {"south": "kitchen"},
    "kitchen": {"east": "dining room", "north": "garden", "west": "backyard"},
    "living room": {"east": "bedroom", "south": "office", "west": "dining room"},
    "office": {"east": "bathroom", "north": "living room"},
}
_FURNITURE = {
    "bedroom": "table",
    "dining room": "table",
    "living room": "table",
    "office": "chest",
    "kitchen": "fridge",
}
_FOOD = ("fresh food", "fruit", "stale food")

Place = tuple[str, str]  # a room, and its floor or its furniture
_CARRIED = ("", "hands")
_EATEN = ("", "eaten")
_FRIDGE = ("kitchen", "fridge")
_FIRST_PLACES = {
    "bowl": ("bedroom", "table"),
    "coffee cup": ("dining room", "table"),
    "fresh food": ("living room", "table"),
    "fruit": _FRIDGE,
    "plate": ("dining room", "table"),
    "stale food": ("living room", "table"),
    "utensils": ("office", "chest"),
}


class TextNav(gymnasium.Env[str, str]):
    """Reward 1 once the stale food is in the closed fridge. Eating it loses.

    Args:
        partial: leaves out the room's name and what you carry.
    """

    def __init__(self, partial: bool = False) -> None:
        self.observation_space = text_space()
        self.action_space = text_space()
        self._partial = partial

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Start:
        super().reset(seed=seed)
        self._room = pick(list(_EXITS), seed, self.np_random)
        self._places = dict(_FIRST_PLACES)
        self._closed = {"chest", "fridge"}
        return f"{_TASK}\n\n{self.observation(self._view())}", self._info()

    def step(self, action: str) -> Step:
        commands = self._commands()
        require_offered(action, commands)
        event = commands[action]()
        observation = self.observation(event)
        info = self._info()
        ended = info["won"] or self._places["stale food"] == _EATEN
        return observation, float(info["won"]), ended, False, info

    def scripted_action(self) -> str:
        """Returns the next command of a shortest solution."""
        place = self._places["stale food"]
        goal = "kitchen" if place in (_CARRIED, _FRIDGE) else place[0]
        if self._room != goal:
            return f"go {_first_direction(self._room, goal)}"
        if place == _FRIDGE:
            return "close fridge"
        wanted = "insert stale food" if place == _CARRIED else "take stale food"
        for command in self._commands():
            if command.startswith(wanted):
                return command
        return f"open {_FURNITURE.get(goal)}"

    def _info(self) -> Info:
        won = self._places["stale food"] == _FRIDGE and "fridge" in self._closed
        return {"valid_actions": sorted(self._commands()), "won": won}

    def _commands(self) -> dict[str, Callable[[], str]]:
        """Maps each available command to a function that carries it out and returns the text that the player sees."""
        room = self._room
        furniture = _FURNITURE.get(room, "")
        commands: dict[str, Callable[[], str]] = {
            f"go {direction}": functools.partial(self._go, beyond) for direction, beyond in _EXITS[room].items()
        }
        if furniture in ("chest", "fridge"):
            verb = "open" if furniture in self._closed else "close"
            commands[f"{verb} {furniture}"] = self._swing_door
        moves = [(f"take {thing}", thing, _CARRIED) for thing in self._things_at((room, "floor"))]
        moves += [(f"drop {thing}", thing, (room, "floor")) for thing in self._things_at(_CARRIED)]
        moves += [(f"eat {thing}", thing, _EATEN) for thing in self._things_at(_CARRIED) if thing in _FOOD]
        if furniture and furniture not in self._closed:
            spot = (room, furniture)
            wording = "put {} on table" if furniture == "table" else f"insert {{}} into {furniture}"
            moves += [(f"take {thing} from {furniture}", thing, _CARRIED) for thing in self._things_at(spot)]
            moves += [(wording.format(thing), thing, spot) for thing in self._things_at(_CARRIED)]
        for command, thing, place in moves:
            commands[command] = functools.partial(self._move, command, thing, place)
        return commands

    def _go(self, room: str) -> str:
        self._room = room
        return self._view()

    def _swing_door(self) -> str:
        furniture = _FURNITURE[self._room]
        if furniture in self._closed:
            self._closed.remove(furniture)
            return f"You open the {furniture}. {self._contents()}"
        self._closed.add(furniture)
        return f"You close the {furniture}."

    def _move(self, command: str, thing: str, place: Place) -> str:
        self._places[thing] = place
        return f"You {command}."

    def _view(self) -> str:
        furniture = _FURNITURE.get(self._room)
        floor = self._things_at((self._room, "floor"))
        sentences = []
        if furniture in self._closed:
            sentences.append(f"There is a closed {furniture}.")
        elif furniture:
            article = "a" if furniture == "table" else "an open"
            sentences.append(f"There is {article} {furniture}.")
            sentences.append(self._contents())
        if floor:
            sentences.append(f"On the floor: {', '.join(floor)}.")
        sentences.append(f"Exits: {', '.join(_EXITS[self._room])}.")
        return " ".join(sentences)

    def _contents(self) -> str:
        things = self._things_at((self._room, _FURNITURE[self._room]))
        return f"It holds {', '.join(things) or 'nothing'}."

    def observation(self, event: str) -> str:
        if self._partial:
            return event
        carried = ", ".join(self._things_at(_CARRIED)) or "nothing"
        return f"{event} You are in the {self._room}. You carry {carried}."

    def _things_at(self, place: Place) -> list[str]:
        return [thing for thing, where in self._places.items() if where == place]


def _first_direction(start: str, goal: str) -> str:
    """Searches breadth first."""
    routes = [(room, direction) for direction, room in _EXITS[start].items()]
    while True:
        room, direction = routes.pop(0)
        if room == goal:
            return direction
        routes += [(beyond, direction) for beyond in _EXITS[room].values()]
