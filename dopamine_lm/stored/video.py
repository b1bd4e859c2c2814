"""Records an episode as a video, with the Q-values beside it."""

import collections
import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from dopamine_lm.core.watchers import Decision
from dopamine_lm.envs.actions import NumberedActions
from dopamine_lm.envs.spec import EnvSpec, env_name
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.errors import EnvironmentCrash, UserError, import_extra
from dopamine_lm.utils.output_files import written_whole

_GIF_PALETTE = "split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1"  # one a frame, so it can stream
_FORMATS: dict[str, dict[str, Any]] = {
    ".mp4": {"codec": "libx264", "quality": 7},
    ".gif": {"codec": "gif", "quality": None, "pix_fmt_out": "pal8", "output_params": ["-vf", _GIF_PALETTE]},
}
_HEIGHT = 480  # pixels; H.264 wants multiples of 16
_PANEL_WIDTH = 320
_MARGIN = 16
_MOST_ACTIONS = 18
_TRACED_STEPS = 200
_INK = "#222222"
_TAKEN = "#D55E00"
_OTHER = "#9DB8CC"


class Video:
    """Call `look` before each step of the episode, and `add` after it."""

    def __init__(self, path: Path, env: gymnasium.Env, spec: EnvSpec) -> None:
        if path.suffix.lower() not in _FORMATS:
            raise UserError(f"--video must end in {' or '.join(_FORMATS)}, and is {path}.")
        actions = spec.actions
        if not isinstance(actions, NumberedActions) or getattr(env, "render_mode", None) != "rgb_array":
            raise UserError(
                f"--video cannot film {env_name(env)}: it needs Discrete actions and the render mode 'rgb_array'. "
                "For text, use --transcript."
            )
        self._ffmpeg = import_extra("imageio_ffmpeg", "video")
        self._path = path.expanduser().absolute()
        self._env = env
        self._names = [f"action {actions.to_env(action)}" for action in range(spec.num_actions)]
        if env.has_wrapper_attr("action_names") and env.action_space == env.unwrapped.action_space:
            self._names = env.get_wrapper_attr("action_names")
        self._font = ImageFont.load_default(14)
        self._values: collections.deque[float] = collections.deque(maxlen=_TRACED_STEPS)
        self._steps = 0
        self._score = 0.0
        self._spread = 1e-6  # the gap in Q-value that a full bar stands for
        self._has_ended = False

    @contextlib.contextmanager
    def recording(self) -> Iterator["Video"]:
        """The file appears only once it is whole."""
        with written_whole(self._path) as self._partial:
            with contextlib.ExitStack() as self._resources:
                yield self
            self._require_whole()

    def look(self) -> None:
        if self._has_ended:
            return
        try:
            picture = Image.fromarray(np.asarray(self._env.render(), np.uint8))
        except gymnasium.error.DependencyNotInstalled as error:
            raise UserError(f"{error}. In your clone of dopamine_lm, run: pip install '.[video]'") from None
        except Exception as error:
            raise EnvironmentCrash(f"{env_name(self._env)}, step {self._steps}: render raised {error!r}") from error
        scaled_width = picture.width * _HEIGHT / picture.height
        width = 16 * max(1, round(scaled_width / 16))
        self._picture = picture.resize((width, _HEIGHT))

    def add(self, before: TimeStep, decision: Decision, after: TimeStep) -> None:
        best_value = decision.q_values[decision.allowed].max()
        self._values.append(float(best_value))
        self._write(decision)
        self._steps += 1
        self._score += after.reward
        if after.last:
            self.look()
            self._write(None)
            self._has_ended = True

    def _write(self, decision: Decision | None) -> None:
        frame = Image.new("RGB", (self._picture.width + _PANEL_WIDTH, _HEIGHT), "#F4F4F4")
        frame.paste(self._picture)
        pen = ImageDraw.Draw(frame)
        left = self._picture.width + _MARGIN
        pen.text((left, 10), f"Step {self._steps}     Return {self._score:g}", _INK, self._font)
        if decision:
            self._draw_actions(pen, left, decision)
        self._draw_trace(pen, left)
        if not self._steps:
            options = {"ffmpeg_log_level": "error", **_FORMATS[self._path.suffix.lower()]}
            fps = self._env.metadata.get("render_fps", 30)
            self._writer = self._ffmpeg.write_frames(str(self._partial), frame.size, fps=fps, **options)
            self._resources.callback(self._writer.close)
            self._writer.send(None)
        with contextlib.suppress(OSError, StopIteration):  # ffmpeg has died, which `_require_whole` reports
            self._writer.send(frame.tobytes())

    def _require_whole(self) -> None:
        """imageio-ffmpeg does not look at ffmpeg's exit status, so we count the frames."""
        with contextlib.suppress(RuntimeError):
            frames, _ = self._ffmpeg.count_frames_and_secs(self._partial)
            if frames > self._steps:
                return
        raise UserError(f"{self._path} cannot be written: ffmpeg did not finish it. Is the disk full?")

    def _draw_actions(self, pen: ImageDraw.ImageDraw, left: int, decision: Decision) -> None:
        """A bar is the gap to the worst action, because the values themselves are nearly equal."""
        allowed = np.flatnonzero(decision.allowed)
        # The taken action comes first, so that it is always shown.
        ranked = sorted(allowed, key=lambda action: (action != decision.action, -decision.q_values[action]))
        shown = sorted(ranked[:_MOST_ACTIONS])
        gaps = decision.q_values[shown] - decision.q_values[shown].min()
        self._spread = max(0.98 * self._spread, float(gaps.max()), 1e-6)
        pen.text((left, 36), "Q-value, and lead over the worst action", _INK, self._font)
        row_height = min(28, 306 // len(shown))
        for place, (action, gap) in enumerate(zip(shown, gaps, strict=True)):
            top = 58 + place * row_height
            is_taken = action == decision.action
            colour = _TAKEN if is_taken else _INK
            pen.text((left, top), self._names[action], colour, self._font)
            pen.text((left + 175, top), f"{decision.q_values[action]:.3f}", colour, self._font, anchor="ra")
            bar = (left + 183, top + 2, left + 185 + 103 * gap / self._spread, top + 15)
            pen.rectangle(bar, _TAKEN if is_taken else _OTHER)

    def _draw_trace(self, pen: ImageDraw.ImageDraw, left: int) -> None:
        values = np.array(self._values)
        width = _PANEL_WIDTH - 2 * _MARGIN
        bottom = _HEIGHT - _MARGIN
        pen.text((left, 376), f"Best Q-value: {values.min():.3g} to {values.max():.3g}", _INK, self._font)
        pen.rectangle((left, 398, left + width, bottom), "white")
        heights = (values - values.min()) / (np.ptp(values) or 1)
        xs = [left + width * step / _TRACED_STEPS for step in range(len(values))]
        ys = [bottom - 3 - 60 * height for height in heights]
        pen.line(list(zip(xs, ys, strict=True)), _TAKEN, 2)
