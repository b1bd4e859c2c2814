"""Cuts replay's rows into chunks that are written once."""

import functools
from collections.abc import Iterable

from dopamine_lm.replay.buffer import Replay
from dopamine_lm.runs.checkpoint import Chunks, oldest_first, span_of

_ROWS_PER_CHUNK = 16384  # bounds the memory that saving takes


def live_chunks(replay: Replay, saved: Iterable[str]) -> Chunks:
    """Returns the saved chunks that still hold a live row, and new ones for the rows since."""
    saved_spans = [span_of(name) for name in saved]
    chunks = {}
    for ring in ("steps", "windows"):
        live = replay.live_rows(ring)
        spans = [rows for saved_ring, rows in saved_spans if saved_ring == ring and rows.stop > live.start]
        saved_up_to = max((rows.stop for rows in spans), default=live.start)
        unsaved = range(saved_up_to, live.stop)
        spans += [unsaved[start : start + _ROWS_PER_CHUNK] for start in range(0, len(unsaved), _ROWS_PER_CHUNK)]
        for rows in spans:
            chunks[f"{ring}-{rows.start}-{rows.stop}"] = functools.partial(replay.export_rows, ring, rows)
    return chunks


def restore_chunks(replay: Replay, chunks: Chunks) -> None:
    """Fills replay's rings from a checkpoint's chunks."""
    for ring, rows, read in oldest_first(chunks):
        replay.restore_rows(ring, rows, read())
