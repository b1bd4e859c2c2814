"""Shows a run's progress on standard error: a progress bar, and a line for each iteration."""

import sys
import time
from collections.abc import Callable, Iterable, Sequence

from rich import progress
from rich.console import Console, RenderableType

from dopamine_lm.errors import for_terminal
from dopamine_lm.runs.metrics import Metrics
from dopamine_lm.runs.samples import SampleLine

# An iteration's line has those of these that the run measures.
_SHOWN = (
    *("train_return", "eval_return", "untuned_return", "train_kl", "eval_kl", "eval_cut_share"),
    *("eval_estimated_return", "logged_return", "eval_support"),
    *("loss", "eval_loss", "untuned_loss", "eval_agreement", "steps_per_second"),
)
_UNTUNED_SHOWN = ("untuned_return", "untuned_cut_share", "untuned_loss", "untuned_agreement")
_PROMPT_CHARACTERS = 60
_COMPLETION_CHARACTERS = 160


def plain_console() -> Console:
    """Returns a console on standard error that prints text verbatim, without interpreting markup."""
    return Console(
        stderr=True,
        force_terminal=sys.stderr.isatty(),  # Jupyter sets FORCE_COLOR, but cannot move the cursor
        force_jupyter=False,
        markup=False,
        highlight=False,
        emoji=False,
        soft_wrap=True,
    )


class _PollingBar(progress.Progress):
    """Reads the progress on its own thread. Being told at every step would slow a small network."""

    steps: Callable[[], int] = staticmethod(int)

    def get_renderables(self) -> Iterable[RenderableType]:
        for task in self.task_ids:
            self.update(task, completed=self.steps())
        return super().get_renderables()


class Display:
    """What a run shows on standard error."""

    def __init__(self) -> None:
        self._console = plain_console()
        self._bar = _PollingBar(
            progress.TextColumn("{task.description}"),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            console=self._console,
            refresh_per_second=2,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("steps")
        self.shows_bar = self._console.is_interactive  # a pipe, a file or a notebook gets it only at the end
        self.spoke_at = time.monotonic()

    def say(self, message: str) -> None:
        self.spoke_at = time.monotonic()
        self._console.print(for_terminal(message))

    def bar(self, steps: Callable[[], int], total: int) -> progress.Progress:
        """Returns a context manager that shows the bar. It asks for the count of `steps` whenever it is drawn."""
        self._bar.reset(self._task, completed=steps(), total=total)
        self._bar.steps = steps
        return self._bar

    def untuned(self, metrics: Metrics) -> None:
        if figures := _figures(metrics, _UNTUNED_SHOWN):
            self.say(f"steps 0  {figures}")

    def iteration(self, metrics: Metrics) -> None:
        self.say(f"iteration {metrics['iteration']}  steps {metrics['steps']}  {_figures(metrics, _SHOWN)}")

    def sample(self, sample: SampleLine) -> None:
        """Shows the end of the prompt, or of a chat's last message, and the beginning of the completion."""
        prompt = sample["prompt"]
        if isinstance(prompt, dict):
            prompt = prompt["messages"]
        if isinstance(prompt, list):
            prompt = prompt[-1].get("content")
        prompt = str(prompt)
        if len(prompt) > _PROMPT_CHARACTERS:
            prompt = "..." + prompt[-_PROMPT_CHARACTERS:]
        completion = sample["completion"]
        if len(completion) > _COMPLETION_CHARACTERS:
            completion = completion[:_COMPLETION_CHARACTERS] + "..."
        self.say(f"  {prompt!r} -> {completion!r}  {_figures(sample, ['reward'])}")


def _figures(metrics: Metrics, names: Sequence[str]) -> str:
    return "  ".join(f"{name} {metrics[name]:.5g}" for name in names if metrics.get(name) is not None)
