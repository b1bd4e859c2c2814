"""Atari games in another mode or difficulty, which ale-py's vector environment cannot set."""

from typing import Any

import ale_py
import gymnasium
import numpy as np
from ale_py import roms

from dopamine_lm.errors import UserError

_FRAMES_PER_STEP = 4


def load_emulator(rom: str, sticky_probability: float = 0.0, seed: int = 0) -> ale_py.ALEInterface:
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
        self._rom, self._mode, self._difficulty = rom, mode, difficulty
        self._sticky_probability, self._noop_max, self._grayscale = repeat_action_probability, noop_max, grayscale
        height, width = emulator.getScreenDims()
        self._rows, self._columns = _area_weights(height, img_height), _area_weights(width, img_width)
        self._emulators = [emulator] * count  # placeholders until `reset` loads an emulator for each lane
        self._frames = np.zeros((count, 1, img_height, img_width, *([] if grayscale else [3])), np.uint8)

    def reset(self, seed: int = 0, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        for lane in np.flatnonzero(options["reset_mask"]) if options else range(len(self._emulators)):
            emulator = self._emulators[lane] = load_emulator(self._rom, self._sticky_probability, seed)
            if self._mode is not None:
                emulator.setMode(self._mode)
            if self._difficulty is not None:
                emulator.setDifficulty(self._difficulty)
            emulator.reset_game()
            for _ in range(np.random.default_rng(seed).integers(max(self._noop_max, 1))):
                emulator.act(ale_py.Action.NOOP)
            self._frames[lane, 0] = self._resized(self._screen(emulator))
        return self._frames.copy(), self._info()

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, list[int], list[bool], list[bool], dict[str, Any]]:
        rewards = []
        for lane, (emulator, action) in enumerate(zip(self._emulators, actions, strict=True)):
            reward = sum(emulator.act(self._actions[action]) for _ in range(_FRAMES_PER_STEP - 1))
            before_last = self._screen(emulator)
            rewards.append(reward + emulator.act(self._actions[action]))
            self._frames[lane, 0] = self._resized(np.maximum(before_last, self._screen(emulator)))
        ended = [emulator.game_over() for emulator in self._emulators]
        return self._frames.copy(), rewards, ended, [False] * len(ended), self._info()

    def close(self) -> None:
        self._emulators.clear()

    def _info(self) -> dict[str, Any]:
        return {"lives": np.array([emulator.lives() for emulator in self._emulators])}

    def _screen(self, emulator: ale_py.ALEInterface) -> np.ndarray:
        return emulator.getScreenGrayscale() if self._grayscale else emulator.getScreenRGB()

    def _resized(self, screen: np.ndarray) -> np.ndarray:
        return np.rint(np.einsum("yh,hw...,xw->yx...", self._rows, screen, self._columns, optimize=True))


def _area_weights(source: int, target: int) -> np.ndarray:
    """Returns [target, source]: each source pixel's share of a target pixel, as in OpenCV's INTER_AREA."""
    edges = np.linspace(0, source, target + 1)[:, None]
    return np.diff(np.clip(edges - np.arange(source), 0, 1), axis=0).astype(np.float32) * target / source
