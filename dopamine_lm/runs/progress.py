"""Shows a run's progress on standard error: a progress bar, and a line for each iteration."""

import sys

from rich import progress
from rich.console import Console

from dopamine_lm.errors import for_terminal
from dopamine_lm.runs.metrics import Metrics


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


class Display:
    def __init__(self) -> None:
        self._console = plain_console()
        self._bar = progress.Progress(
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

    def say(self, message: str) -> None:
        self._console.print(for_terminal(message))

    def bar(self, steps: int, total: int) -> progress.Progress:
        """Returns a context manager that shows the bar."""
        self._bar.reset(self._task, completed=steps, total=total)
        self._next_shown, self._stride = 0, min(64, total // 1000)
        return self._bar

    def advance_to(self, steps: int) -> None:
        if steps >= self._next_shown:  # an update at every step would slow a small network
            self._bar.update(self._task, completed=steps)
            self._next_shown = steps + self._stride

    def iteration(self, metrics: Metrics) -> None:
        self._bar.update(self._task, completed=metrics["steps"])
        shown = ("train_return", "eval_return", "loss", "steps_per_second")
        figures = "  ".join(f"{name} {metrics[name]:.5g}" for name in shown if metrics.get(name) is not None)
        self.say(f"iteration {metrics['iteration']}  steps {metrics['steps']}  {figures}")
