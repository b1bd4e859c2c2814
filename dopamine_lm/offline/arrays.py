"""Reads an .npz file of arrays with a row for each step, under the names that D4RL and d3rlpy give them."""

import zipfile
from pathlib import Path

import numpy as np

from dopamine_lm.envs.observations import LARGEST_FLOAT32
from dopamine_lm.errors import UserError, located
from dopamine_lm.offline.steps import StepLog
from dopamine_lm.utils.text_files import READ_ERRORS, unreadable

_NEEDED = ("observations", "actions", "rewards", "terminals")
_CUTS = ("timeouts", "episode_terminals")  # d3rlpy 1 has the second, which marks the endings too
_OTHER_NAMES = {"terminations": "terminals", "truncations": "timeouts"}  # Gymnasium's


def read_arrays(path: Path) -> StepLog:
    arrays = _loaded(path)
    with located(str(path)):
        _require_one_length(arrays)
        terminated = _flags("terminals", arrays["terminals"])
        cuts = [_flags(name, arrays[name]) for name in _CUTS if name in arrays]
        is_last = np.any([terminated, *cuts], axis=0)
        is_last[-1] = True
        observations = _finite("observations", arrays["observations"])
        next_observations = arrays.get("next_observations")
        if next_observations is not None and next_observations.shape != observations.shape:
            raise UserError(f"next_observations is {next_observations.shape}, and observations {observations.shape}")
        return StepLog(
            observations=observations,
            next_observations=next_observations,
            actions=_actions(arrays["actions"]),
            rewards=_scalars("rewards", arrays["rewards"]).astype(float),
            terminated=terminated,
            is_last=is_last,
            place=lambda row: f"{path}, row {row}",
        )


def _loaded(path: Path) -> dict[str, np.ndarray]:
    try:
        with path.open("rb") as content, np.lib.npyio.NpzFile(content, allow_pickle=False) as file:
            names = {_OTHER_NAMES.get(name.lower(), name.lower()): name for name in file}
            arrays = {name: file[names[name]] for name in (*_NEEDED, *_CUTS, "next_observations") if name in names}
    except (*READ_ERRORS, ValueError, zipfile.BadZipFile) as error:
        raise unreadable(path, "data set", error) from None
    if missing := [name for name in _NEEDED if name not in arrays]:
        raise UserError(f"{path} has no array {missing[0]}. It needs {', '.join(_NEEDED)}, and has {list(names)}.")
    return arrays


def _require_one_length(arrays: dict[str, np.ndarray]) -> None:
    lengths = {name: len(array) if array.ndim else 0 for name, array in arrays.items()}
    if len(set(lengths.values())) > 1 or not lengths["rewards"]:
        raise UserError(f"each array needs a row for each step, and their lengths are {lengths}")


def _finite(name: str, array: np.ndarray) -> np.ndarray:
    if array.dtype.kind not in "biuf":
        raise UserError(f"{name} should hold numbers, and holds {array.dtype}")
    if array.dtype.kind == "f":
        _require_all(name, array, np.abs(array) <= np.float32(LARGEST_FLOAT32), "finite")
    return array


def _scalars(name: str, array: np.ndarray) -> np.ndarray:
    """d3rlpy keeps a number for each step as [N, 1]."""
    if array.size != len(array):
        raise UserError(f"{name} should have one number for each step, and has the shape {array.shape}")
    return _finite(name, array.ravel())


def _flags(name: str, array: np.ndarray) -> np.ndarray:
    flags = _scalars(name, array)
    _require_all(name, flags, np.isin(flags, (0, 1)), "0 or 1")
    return flags.astype(bool)


def _actions(array: np.ndarray) -> np.ndarray:
    _finite("actions", array)
    _require_all("actions", array, array % 1 == 0, "whole, since Q-learning chooses among a finite set")
    is_multi_discrete = array.size > len(array)
    return (array if is_multi_discrete else array.ravel()).astype(np.int64)


def _require_all(name: str, array: np.ndarray, is_fit: np.ndarray, wanted: str) -> None:
    if not is_fit.all():
        where = np.unravel_index(is_fit.argmin(), is_fit.shape)
        raise UserError(f"{name}[{where[0]}] should be {wanted}, and holds {array[where]}")
