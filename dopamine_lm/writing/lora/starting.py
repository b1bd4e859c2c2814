"""Starts from the adapters of another run, or of a PEFT folder."""

import os
from pathlib import Path

import gin

from dopamine_lm.config import state
from dopamine_lm.config.binding import inherit
from dopamine_lm.config.settings import effective
from dopamine_lm.core.starting import EarlierRun
from dopamine_lm.errors import UserError, located, warn
from dopamine_lm.lm.model_files import ADAPTER_CONFIG
from dopamine_lm.lm.peft import read_adapters
from dopamine_lm.writing.lora.network import DEFAULT_RANK, SAVED_ADAPTERS, Lora, count_blocks, saved_adapters

_NAME = "TransformerEncoder.model_name"
_REVISION = "TransformerEncoder.revision"
_LOWEST_BLOCK = "the lowest adapted block"  # PEFT's count from the bottom, and Lora.blocks from the top


def peft_folder(path: str | os.PathLike[str]) -> EarlierRun | None:
    """Presents a PEFT folder as the run that could have made it. Returns None for any other path."""
    folder = Path(path).expanduser()
    if not (folder / ADAPTER_CONFIG).exists():
        return None
    with located(f"Runner.init_from, {path}"):
        base_model, adapters = read_adapters(folder)
    settings = {
        _NAME: repr(base_model),
        "Lora.rank": str(max(min(value.shape) for value in adapters.values())),
        _LOWEST_BLOCK: str(min(int(name.partition("/")[0]) for name in adapters)),
    }
    weights = {SAVED_ADAPTERS + name: value for name, value in adapters.items()}
    return EarlierRun(os.fspath(path), {"settings": settings}, weights)


def make_room_for_start(total_blocks: int) -> None:
    """Raises the defaults of the rank and the blocks to those of a PEFT folder. A continued run keeps its own."""
    earlier = state.started_from
    sizes = {}
    if state.resumed.get("Runner.init_from", "None") != "None":
        sizes = {name: state.resumed[name] for name in ("Lora.rank", "Lora.blocks")}
    elif _LOWEST_BLOCK in earlier:
        bound = gin.get_bindings(Lora)
        blocks = min(total_blocks - int(earlier[_LOWEST_BLOCK]), total_blocks)
        if blocks > count_blocks(bound.get("blocks"), total_blocks):
            sizes["Lora.blocks"] = str(blocks)
        if int(earlier["Lora.rank"]) > bound.get("rank", DEFAULT_RANK):
            sizes["Lora.rank"] = earlier["Lora.rank"]
    with gin.unlock_config():
        inherit(sizes, "Runner.init_from")


def start_from(lora: Lora, earlier: EarlierRun) -> None:
    then = earlier.manifest["settings"]
    now = effective()
    adapters = saved_adapters(earlier.weights)
    with located(f"Runner.init_from, {earlier.path}"):
        if not adapters:
            raise UserError("that run has no LoRA adapters. Runs of generation/lora.gin have")
        if then.get(_REVISION, now[_REVISION]) != now[_REVISION]:
            raise UserError(
                f"its adapters are for {then[_NAME]} at {then[_REVISION]}. Bind that {_NAME} and {_REVISION}"
            )
        if _REVISION not in then and then[_NAME] != now[_NAME]:  # PEFT records a name, and a model may have several
            warn(f"Runner.init_from: {earlier.path} adapts {then[_NAME]}, and {_NAME} is {now[_NAME]}.")
        lora.start_from(adapters)
