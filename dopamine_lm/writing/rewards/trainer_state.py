"""What a reward function gets as `trainer_state`."""

import dataclasses
import math
from typing import Any

from dopamine_lm.errors import warn

# The fields that move in TRL and have no counterpart here, with the values that TrainerState starts from.
_NOT_KEPT: dict[str, Any] = {
    "log_history": (),
    "num_input_tokens_seen": 0,
    "total_flos": 0,
    "logging_steps": 500,
    "eval_steps": 500,
    "save_steps": 500,
    "best_metric": None,
    "best_global_step": None,
    "best_model_checkpoint": None,
}


@dataclasses.dataclass
class TrainerState:
    """The fields of transformers' `TrainerState`, which TRL passes. Its steps are batches of completions."""

    global_step: int = 0
    max_steps: int = 1
    train_batch_size: int = 1
    num_prompts: int = 1
    is_world_process_zero: bool = True
    is_local_process_zero: bool = True
    is_hyper_param_search: bool = False
    trial_name: None = None
    trial_params: None = None

    @property
    def epoch(self) -> float:
        """How often each training prompt has been drawn, on average."""
        return self.global_step * self.train_batch_size / self.num_prompts

    @property
    def num_train_epochs(self) -> int:
        return math.ceil(self.max_steps * self.train_batch_size / self.num_prompts)

    def __getattr__(self, name: str) -> Any:
        if name not in _NOT_KEPT:
            raise AttributeError(f"trainer_state has no field {name!r}")
        warn(f"A reward function reads trainer_state.{name}, which is always {_NOT_KEPT[name]!r} here.")
        return _NOT_KEPT[name]
