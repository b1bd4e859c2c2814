"""Writes metrics.jsonl and TensorBoard events, and keeps both consistent with the newest checkpoint's history."""

import io
import json
import math
from pathlib import Path
from typing import Any, NamedTuple

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary, SummaryMetadata
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.summary.writer.record_writer import RecordWriter

from dopamine_lm.errors import UserError, warn
from dopamine_lm.runs import files
from dopamine_lm.runs.folder import RunFolder

Metrics = dict[str, Any]


class Entry(NamedTuple):
    """The metrics and texts that one iteration logs, with the time at which it ended."""

    ended_at: float
    metrics: Metrics
    texts: dict[str, str] | None = None
    added: Metrics | None = None  # by callbacks, after the rest was logged


History = list[Entry]

_TAGS = {
    # Dopamine's
    "train_return": "Train/AverageReturns",
    "train_episodes": "Train/NumEpisodes",
    "steps_per_second": "Train/AverageStepsPerSecond",
    "eval_return": "Eval/AverageReturns",
    "eval_episodes": "Eval/NumEpisodes",
    # ours
    "loss": "Train/Loss",
    "mean_q": "Train/MeanQ",
    "epsilon": "Train/Epsilon",
    "gradient_norm": "Train/GradientNorm",
    "weight_norm": "Train/WeightNorm",
    "dormant_units": "Train/DormantUnits",
    "dead_layers": "Train/DeadLayers",
    "eval_predicted_value": "Eval/PredictedValue",
    "eval_discounted_return": "Eval/DiscountedReturn",
}


class MetricsLog:
    """A run's two logs of the same metrics: metrics.jsonl, and TensorBoard's event file."""

    def __init__(self, folder: RunFolder) -> None:
        self._lines = folder.metrics_file
        self._events = folder.tensorboard / "events.out.tfevents.0.dopamine_lm"

    def match(self, history: History) -> None:
        """Makes both logs match `history`, whatever state the last process left them in. Logged texts are kept."""
        self._events.parent.mkdir(exist_ok=True)
        logged = _whole_records(_content_of(self._events))
        lines = []
        events = [_record(Event(file_version="brain.Event:2"))]
        for entry in history:
            added = entry.added or {}
            lines.append(_line(entry.metrics | added))
            for each in _in_events(entry):
                time_and_step = (each.ended_at, each.metrics["steps"])
                events.append(logged.get(time_and_step) or _event(each))
        contents = {self._lines: b"".join(lines), self._events: b"".join(events)}
        for path, expected in contents.items():
            found = _content_of(path)
            if expected.startswith(found):  # appending keeps an open TensorBoard following the file
                files.write_durably(path, expected[len(found) :], "ab")
            else:
                if path == self._lines and found.count(b"\n") > len(history):
                    warn(f"{path} went past the checkpoint. Its rows from iteration {len(history)} on are dropped.")
                files.replace_atomically(path, expected)

    def append(self, entry: Entry) -> None:
        files.write_durably(self._lines, _line(entry.metrics), "ab")
        events = [_event(each) for each in _in_events(entry)]
        files.write_durably(self._events, b"".join(events), "ab")


def read_metrics(folder: RunFolder) -> list[Metrics]:
    path = folder.metrics_file
    text = path.read_text(encoding="utf-8-sig") if path.exists() else ""
    rows = []
    for number, line in enumerate(text.splitlines(keepends=True), start=1):
        if not line.strip():
            continue
        try:
            rows.append(json.loads(line))
        except ValueError:
            if line.endswith("\n"):  # a last line without a newline is still being written
                raise UserError(f"{path}, line {number}, is damaged. Training there again restores it.") from None
    return rows


def untuned_rows(metrics: Metrics) -> list[Metrics]:
    """Returns the untuned model's figures as an evaluation at step 0, or no row if there are none."""
    untuned = {name.replace("untuned", "eval", 1): metrics[name] for name in metrics if name.startswith("untuned_")}
    return [{"steps": 0, **untuned}] if untuned else []


def _content_of(path: Path) -> bytes:
    return path.read_bytes() if path.exists() else b""


def _line(metrics: Metrics) -> bytes:
    finite = {name: value if value is not None and math.isfinite(value) else None for name, value in metrics.items()}
    return json.dumps(finite).encode() + b"\n"


def _in_events(entry: Entry) -> list[Entry]:
    """The untuned model's figures are drawn at step 0, and the callbacks' follow the others."""
    metrics = {name: value for name, value in entry.metrics.items() if not name.startswith("untuned_")}
    entries = []
    untuned = untuned_rows(entry.metrics)
    if untuned and not metrics["iteration"]:
        entries += [Entry(entry.ended_at, row) for row in untuned]
    entries.append(entry._replace(metrics=metrics))
    if entry.added:
        added = {"steps": metrics["steps"], **entry.added}
        entries.append(Entry(entry.ended_at + 1e-3, added))
    return entries


def _event(entry: Entry) -> bytes:
    values = [
        Summary.Value(tag=_tag(name), simple_value=value)
        for name, value in entry.metrics.items()
        if value is not None and name not in ("iteration", "steps")
    ]
    if entry.texts:
        values += [_text_value(tag, text) for tag, text in entry.texts.items()]
    event = Event(wall_time=entry.ended_at, step=entry.metrics["steps"], summary=Summary(value=values))
    return _record(event)


def _text_value(tag: str, text: str) -> Summary.Value:
    # TensorBoard reads Markdown and HTML. An indented block is shown as it is, whatever it holds.
    block = "\n".join(f"    {line}" for line in text.splitlines())
    tensor = TensorProto(dtype="DT_STRING", string_val=[block.encode(errors="backslashreplace")])
    about = SummaryMetadata(plugin_data=SummaryMetadata.PluginData(plugin_name="text"))
    return Summary.Value(tag=tag, metadata=about, tensor=tensor)


def _tag(name: str) -> str:
    if name in _TAGS:
        return _TAGS[name]
    if name.startswith("eval_"):
        return f"Eval/{name.removeprefix('eval_')}"
    return f"Train/{name.removeprefix('train_')}"


def _record(event: Event) -> bytes:
    return _framed(event.SerializeToString())


def _framed(payload: bytes) -> bytes:
    """A TFRecord: 8 bytes of length, 4 of checksum, the payload, and 4 more of checksum."""
    buffer = io.BytesIO()
    RecordWriter(buffer).write(payload)
    return buffer.getvalue()


def _whole_records(content: bytes) -> dict[tuple[float, int], bytes]:
    """Returns an event file's undamaged records, by their time and step."""
    records = {}
    start = 0
    while start < len(content):
        length = int.from_bytes(content[start : start + 8], "little")
        record = content[start : start + 12 + length + 4]  # as `_framed` lays it out
        payload = record[12:-4]
        if _framed(payload) == record:
            event = Event.FromString(payload)
            records[event.wall_time, event.step] = record
        start += len(record)
    return records
