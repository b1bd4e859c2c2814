"""Makes a MinAtar episode depend on its seed alone, which exact resume needs."""

from typing import Any

import gymnasium


class FreshStickyAction(gymnasium.Wrapper):
    """MinAtar's `reset` keeps the last episode's action, which a sticky first step would repeat."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self.unwrapped.game.last_action = 0  # type: ignore[attr-defined]
        return self.env.reset(seed=seed, options=options)
