"""Atari games under Dopamine's protocol, on ale-py's vector environment."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import SupportsFloat

import ale_py
import gymnasium
import numpy as np
from ale_py import roms

from dopamine_lm.config.values import Count, PositiveCount, checked
from dopamine_lm.envs.atari_modes import FRAMES_PER_STEP, GamesInTurn, load_emulator
from dopamine_lm.envs.observations import Observation
from dopamine_lm.errors import UserError

StepResult = tuple[Observation, SupportsFloat, bool, bool, dict[str, object]]  # what Gymnasium's `step` returns

_SCREEN_HEIGHT = 210
_SCREEN_WIDTH = 160
# ale-py ships these ROMs but has no one-player mode for them, and loading one ends the process.
_TWO_PLAYER_GAMES = ("combat", "joust", "maze_craze", "warlords")

# Set explicitly, because ale-py's defaults differ from Dopamine's protocol.
_PROTOCOL: dict = {
    "frameskip": FRAMES_PER_STEP,
    "maxpool": True,
    "stack_num": 1,  # the agent stacks frames itself, so that replay stores each frame once
    "use_fire_reset": False,
    "reward_clipping": False,
    "episodic_life": False,  # it would restart the whole game at the first lost life
    "life_loss_info": False,
    "max_num_frames_per_episode": 2**31 - 1,  # the Runner truncates episodes, so it sees their last frame
    "autoreset_mode": "NextStep",  # we reset a finished lane before its next step, so no lane in use auto-resets
}


def game_name(rom: str) -> str:
    """Converts a ROM id such as 'ms_pacman' to a game name such as 'MsPacman'."""
    return rom.title().replace("_", "")


def games() -> dict[str, str]:
    """Returns the ROM id of each game that ale-py ships, by its name."""
    return {game_name(rom): rom for rom in roms.get_all_rom_ids()}


def gym_era_kwargs(name: str) -> dict | None:
    """Returns the kwargs that ale-py registers for an old Gym id such as 'PongNoFrameskip-v4', or else None."""
    spec = gymnasium.registry.get(name)
    if spec is None or spec.entry_point != "ale_py.env:AtariEnv":
        return None
    game = game_name(spec.kwargs.get("game", ""))
    return spec.kwargs if re.fullmatch(rf"{game}[A-Za-z]*-v[04]", name) else None


def find_rom(name: str) -> str | None:
    """Returns the ROM id for 'MsPacman', 'ms_pacman', 'ALE/MsPacman-v5' or 'MsPacmanNoFrameskip-v4', or else None."""
    registered = gym_era_kwargs(name)
    if registered:
        return registered["game"]
    bare = re.sub(r"^ALE/(\w+)-v5$", r"\1", name).replace("_", "").lower()
    return next((rom for game, rom in games().items() if game.lower() == bare), None)


@dataclasses.dataclass
class AtariSettings:
    """What `create_environment.kwargs` may hold for an Atari game."""

    sticky_actions: bool = True
    terminal_on_life_loss: bool = False
    noop_max: Count = 0  # each episode starts with a seeded random number of no-op frames, below this bound
    full_action_space: bool = False
    mode: Count | None = None
    difficulty: Count | None = None
    screen_size: PositiveCount = 84  # the side of the square to which the screen is shrunk

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = checked(field.name, field.type, getattr(self, field.name))
            setattr(self, field.name, value)
        if self.screen_size > _SCREEN_HEIGHT:
            raise UserError(f"screen_size is {self.screen_size}, and the screen has only {_SCREEN_HEIGHT} rows.")


class AtariLanes:
    """Several copies (lanes) of one game, which step together on ale-py's threads.

    A frame is uint8: a grey square of `screen_size`, or [210, 160, 3] with `colour`.
    """

    def __init__(self, rom: str, count: int, settings: AtariSettings, colour: bool) -> None:
        options: dict = {
            "grayscale": not colour,
            "img_height": _SCREEN_HEIGHT if colour else settings.screen_size,
            "img_width": _SCREEN_WIDTH if colour else settings.screen_size,
            "repeat_action_probability": 0.25 if settings.sticky_actions else 0.0,
            "full_action_space": settings.full_action_space,
            "noop_max": settings.noop_max,
        }
        self._games: ale_py.AtariVectorEnv | GamesInTurn
        if settings.mode is None and settings.difficulty is None:
            self._games = ale_py.AtariVectorEnv(rom, count, **options, **_PROTOCOL)
        else:
            self._games = GamesInTurn(rom, count, settings.mode, settings.difficulty, **options)
        self.action_space: gymnasium.Space = self._games.single_action_space
        self._terminal_on_life_loss = settings.terminal_on_life_loss
        _, info = self._games.reset()  # ale-py wants a full reset before a partial one
        self._lives = info["lives"].copy()

    def reset(self, lane: int, seed: int) -> tuple[np.ndarray, dict[str, object]]:
        """Begins a game in one lane, and returns its first frame and info."""
        only_this_lane = np.arange(len(self._lives)) == lane
        frames, info = self._games.reset(seed=seed, options={"reset_mask": only_this_lane})
        self._lives[lane] = info["lives"][lane]
        return frames[lane, 0], {"lives": int(self._lives[lane])}

    def step(self, actions: Sequence[object]) -> Iterator[StepResult]:
        """Yields an outcome for each action that is not None. The other lanes play a no-op."""
        played = np.array([0 if action is None else action for action in actions], np.int32)
        frames, *outcomes, info = self._games.step(played)
        life_lost = (info["lives"] < self._lives) & self._terminal_on_life_loss
        self._lives = info["lives"].copy()
        for lane, (reward, terminated, truncated) in enumerate(zip(*outcomes, strict=True)):
            if actions[lane] is not None:
                lane_info: dict[str, object] = {"lives": int(self._lives[lane]), "life_lost": bool(life_lost[lane])}
                yield frames[lane, 0], float(reward), bool(terminated), bool(truncated), lane_info

    def close(self) -> None:
        """Closes the emulators."""
        self._games.close()


class AtariGame(gymnasium.Env[np.ndarray, int]):
    """One game as a plain Gymnasium environment, whose observation is one grey frame."""

    def __init__(self, rom: str, settings: AtariSettings) -> None:
        if rom in _TWO_PLAYER_GAMES:
            raise UserError(f"The Atari game {rom!r} needs two players, which ale-py cannot emulate.")
        self.rom = rom
        self.settings = settings
        self._lane = self.lanes(1)
        self.observation_space = gymnasium.spaces.Box(0, 255, (settings.screen_size,) * 2, np.uint8)
        self.action_space = self._lane.action_space

    def lanes(self, count: int, colour: bool = False) -> AtariLanes:
        """Returns `count` new copies of this game, which step together."""
        return AtariLanes(self.rom, count, self.settings, colour)

    def reset(
        self, *, seed: int | None = None, options: dict[str, object] | None = None
    ) -> tuple[np.ndarray, dict[str, object]]:
        """Begins a game, and returns its first frame and info."""
        super().reset(seed=seed)
        return self._lane.reset(0, _emulator_seed(self, seed))

    def step(self, action: int) -> StepResult:
        """Plays an action for four frames. The observation is the maximum of the last two."""
        if not self.action_space.contains(action):  # ale-py would hang
            raise ValueError(f"{self.rom} has the actions {self.action_space}, and was given {action!r}.")
        return next(self._lane.step([int(action)]))

    def close(self) -> None:
        """Closes the emulator."""
        self._lane.close()


class InColour(gymnasium.Wrapper):
    """Renders the full screen in colour. The agent's emulator is greyscale, so a second one takes the same actions."""

    render_mode = "rgb_array"

    def __init__(self, game: AtariGame) -> None:
        super().__init__(game)
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": 15}
        self._twin = game.lanes(1, colour=True)
        emulator = load_emulator(game.rom)
        actions = emulator.getLegalActionSet() if game.settings.full_action_space else emulator.getMinimalActionSet()
        self.action_names = [action.name for action in actions]

    def reset(
        self, *, seed: int | None = None, options: dict[str, object] | None = None
    ) -> tuple[np.ndarray, dict[str, object]]:
        """Resets both emulators with one seed, so that they play the same game."""
        seed = _emulator_seed(self, seed)
        self._screen, _ = self._twin.reset(0, seed)
        return self.env.reset(seed=seed, options=options)

    def step(self, action: int) -> StepResult:
        """Steps both emulators, and returns the greyscale one's outcome."""
        outcome = self.env.step(action)
        self._screen, *_ = next(self._twin.step([int(action)]))
        return outcome

    def render(self) -> Observation:
        """Returns the newest screen, uint8 [210, 160, 3]."""
        return self._screen

    def close(self) -> None:
        """Closes both emulators."""
        self._twin.close()
        self.env.close()


def _emulator_seed(env: gymnasium.Env, seed: int | None) -> int:
    """Returns a seed of 31 bits, as ale-py takes them. Without one, the environment's own generator draws it."""
    if seed is None:
        return int(env.np_random.integers(2**31))
    return int(seed) % 2**31
