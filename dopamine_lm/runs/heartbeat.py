"""Speaks for a run between its iterations: how far it is, and what it waits for. It has a thread of its own."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from dopamine_lm.runs.progress import Display
from dopamine_lm.runs.stopping import StopSignals

_SECONDS_BETWEEN_LOOKS = 0.25
_SECONDS_OF_SILENCE = 30.0
_SECONDS_TO_STOP = 1.0  # a run that takes longer to honour a signal says why


class Heartbeat:
    """`progress` returns a line that says how far the run is. It is shown where no bar can be."""

    def __init__(self, display: Display, signals: StopSignals, progress: Callable[[], str]) -> None:
        self._display = display
        self._signals = signals
        self._progress = progress
        self._last_progress = ""
        self._reported_at = 0.0  # the time of the last line about a wait
        self._has_explained_stop = False

    @contextlib.contextmanager
    def beating(self) -> Iterator[None]:
        has_ended = threading.Event()

        def beat() -> None:
            while not has_ended.wait(_SECONDS_BETWEEN_LOOKS):
                self.look(time.monotonic())

        thread = threading.Thread(target=beat, name="heartbeat", daemon=True)
        thread.start()
        try:
            yield
        finally:
            has_ended.set()
            thread.join()

    def look(self, now: float) -> None:
        """Says what is due at this time."""
        signals = self._signals
        wait = signals.wait
        if signals.received and not self._has_explained_stop and now - signals.received_at >= _SECONDS_TO_STOP:
            self._has_explained_stop = True
            if wait:
                self._display.say(f"Waiting for {wait.what} before stopping. A second signal saves and stops at once.")
            else:
                self._display.say("Finishing this step and saving. A second signal stops at once, and may lose work.")
        elif wait and now - wait.since >= _SECONDS_OF_SILENCE:
            waited = now - wait.since
            last_reported = self._reported_at - wait.since
            if waited >= 2 * last_reported:
                self._reported_at = now
                self._display.say(f"Waiting for {wait.what}, for {waited:.0f} s so far.")
        elif not self._display.shows_bar and now - self._display.spoke_at >= _SECONDS_OF_SILENCE:
            progress = self._progress()
            if progress != self._last_progress:  # a server may be idle for days
                self._last_progress = progress
                self._display.say(progress)
