"""Atari games in another mode or difficulty, which ale-py's vector environment cannot set.

L is the number of lanes. Their frames are uint8 [L, 1, height, width], with a last axis of 3 in colour.
"""

import ale_py
import gymnasium
import numpy as np
from ale_py import roms

from dopamine_lm.errors import UserError

FRAMES_PER_STEP = 4


def load_emulator(rom: str, sticky_probability: float = 0.0, seed: int = 0) -> ale_py.ALEInterface:
    """Returns a quiet emulator with this game loaded."""
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    emulator = ale_py.ALEInterface()
    emulator.setInt("random_seed", seed)
    emulator.setFloat("repeat_action_probability", sticky_probability)
    emulator.loadROM(str(roms.get_rom_path(rom)))
    return emulator


class GamesInTurn:
    """Steps one emulator per lane in turn. Replaces `ale_py.AtariVectorEnv` in AtariLanes, with the same frames."""

    def __init__(
        self,
        rom: str,
        count: int,
        mode: int | None,
        difficulty: int | None,
        *,
        grayscale: bool,
        img_height: int,
        img_width: int,
        repeat_action_probability: float,
        full_action_space: bool,
        noop_max: int,
    ) -> None:
        emulator = load_emulator(rom)
        for name, value, available in (
            ("mode", mode, emulator.getAvailableModes()),
            ("difficulty", difficulty, emulator.getAvailableDifficulties()),
        ):
            if value not in (None, *available):
                raise UserError(f"The Atari game {rom!r} has no {name} {value}. It has: {available}.")
        self._actions = emulator.getLegalActionSet() if full_action_space else emulator.getMinimalActionSet()
        self.single_action_space = gymnasium.spaces.Discrete(len(self._actions))
        self._rom = rom
        self._mode = mode
        self._difficulty = difficulty
        self._sticky_probability = repeat_action_probability
        self._noop_max = noop_max
        self._grayscale = grayscale
        height, width = emulator.getScreenDims()
        self._rows = _area_weights(height, img_height)
        self._columns = _area_weights(width, img_width)
        self._emulators = [emulator] * count  # placeholders until `reset` loads an emulator for each lane
        frame_shape = (img_height, img_width) if grayscale else (img_height, img_width, 3)
        self._frames = np.zeros((count, 1, *frame_shape), np.uint8)

    def reset(
        self, seed: int = 0, options: dict[str, np.ndarray] | None = None
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Begins a game in the lanes of the [L] `options["reset_mask"]`, or in all. Returns all frames and lives."""
        lanes = np.flatnonzero(options["reset_mask"]) if options else range(len(self._emulators))
        for lane in lanes:
            emulator = load_emulator(self._rom, self._sticky_probability, seed)
            self._emulators[lane] = emulator
            if self._mode is not None:
                emulator.setMode(self._mode)
            if self._difficulty is not None:
                emulator.setDifficulty(self._difficulty)
            emulator.reset_game()
            noops = np.random.default_rng(seed).integers(max(self._noop_max, 1))
            for _ in range(noops):
                emulator.act(ale_py.Action.NOOP)
            self._frames[lane, 0] = self._resized(self._screen(emulator))
        return self._frames.copy(), self._info()

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, list[int], list[bool], list[bool], dict[str, np.ndarray]]:
        """Plays [L] actions. Returns each lane's frame, reward, terminated, truncated and lives."""
        rewards = []
        for lane, (emulator, action) in enumerate(zip(self._emulators, actions, strict=True)):
            reward = sum(emulator.act(self._actions[action]) for _ in range(FRAMES_PER_STEP - 1))
            before_last = self._screen(emulator)
            reward += emulator.act(self._actions[action])
            rewards.append(reward)
            brightest = np.maximum(before_last, self._screen(emulator))
            self._frames[lane, 0] = self._resized(brightest)
        ended = [emulator.game_over() for emulator in self._emulators]
        return self._frames.copy(), rewards, ended, [False] * len(ended), self._info()

    def close(self) -> None:
        """Lets go of the emulators."""
        self._emulators.clear()

    def _info(self) -> dict[str, np.ndarray]:
        return {"lives": np.array([emulator.lives() for emulator in self._emulators])}

    def _screen(self, emulator: ale_py.ALEInterface) -> np.ndarray:
        return emulator.getScreenGrayscale() if self._grayscale else emulator.getScreenRGB()

    def _resized(self, screen: np.ndarray) -> np.ndarray:
        return np.rint(np.einsum("yh,hw...,xw->yx...", self._rows, screen, self._columns, optimize=True))


def _area_weights(source: int, target: int) -> np.ndarray:
    """Returns [target, source]: each source pixel's share of a target pixel, as in OpenCV's INTER_AREA."""
    edges = np.linspace(0, source, target + 1)[:, None]
    before_edge = np.clip(edges - np.arange(source), 0, 1)  # how much of each source pixel lies before each edge
    overlaps = np.diff(before_edge, axis=0).astype(np.float32)
    return overlaps * target / source
