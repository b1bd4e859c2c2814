"""Declares an exported graph's observations, and does in that graph what `checked_observation` does. B is the batch."""

import re
from typing import Any

import tensorflow as tf

from dopamine_lm.envs.observations import Layout, shape_of
from dopamine_lm.envs.rows import CATEGORIES, NUMBERS, VALUES, Column
from dopamine_lm.envs.spec import EnvSpec
from dopamine_lm.networks.encoders import flattened


def signature(spec: EnvSpec, is_batch: bool) -> Any:
    """A text that reaches here is one that the DictEncoder hides, and is left out."""
    batch = [None] if is_batch else []
    if "columns" in spec.layout:
        columns = [column for column in spec.layout["columns"] if column["kind"] != "text"]
        return {column["name"]: _of_column(column, batch) for column in columns}
    observation = _of_layout(spec.layout, "observation", batch)
    if spec.mask_key:
        name = f"observation_{spec.mask_key}"
        observation[spec.mask_key] = tf.TensorSpec([*batch, spec.num_actions], tf.float32, name)
    return observation


def category_tables(layout: Layout) -> dict[str, tf.lookup.StaticHashTable]:
    """Returns, for each column of categories, what maps a name to its place, or to -1."""
    tables = {}
    for column in layout.get("columns", ()):
        if column["kind"] == "category":
            places = tf.constant(list(column["categories"].values()), tf.int64)
            pairs = tf.lookup.KeyValueTensorInitializer(list(column["categories"]), places)
            tables[column["name"]] = tf.lookup.StaticHashTable(pairs, default_value=-1)
    return tables


def converted(layout: Layout, raw: Any, tables: dict[str, tf.lookup.StaticHashTable]) -> Any:
    """Maps a batch of observations as the environment or the table has them to [B, *shape_of(layout)], by entry."""
    return _converted(layout, _grouped(layout["columns"], raw, tables) if "columns" in layout else raw)


def _of_column(column: Column, batch: list[None]) -> tf.TensorSpec:
    name = re.sub(r"\W", "_", column["name"].lower())
    name = name.encode("ascii", "backslashreplace").decode().replace("\\", "")  # a graph's names are ASCII
    dtype = tf.float32 if column["kind"] == "number" else tf.string
    return tf.TensorSpec([*batch, *column.get("shape", ())], dtype, f"observation_{name}")


def _of_layout(layout: Layout, name: str, batch: list[None]) -> Any:
    if layout["kind"] == "array":
        return tf.TensorSpec([*batch, *layout["shape"]], layout["dtype"], name)
    if layout["kind"] == "one_hot":
        count = len(layout["sizes"])
        return tf.TensorSpec([*batch, count] if count > 1 else batch, tf.int64, name)
    parts = {key: _of_layout(part, f"{name}_{key}", batch) for key, part in layout["parts"] if part["kind"] != "text"}
    return tuple(parts.values()) if list(parts) == list(range(len(layout["parts"]))) else parts


def _grouped(columns: list[Column], row: Any, tables: dict[str, tf.lookup.StaticHashTable]) -> dict[str, Any]:
    numbers = [flattened(row[column["name"]]) for column in columns if column["kind"] == "number"]
    places = [table.lookup(row[name]) for name, table in tables.items()]
    values = {NUMBERS: tf.concat(numbers, 1) if numbers else None, CATEGORIES: tf.stack(places, 1) if places else None}
    return {**values, VALUES: values}


def _converted(layout: Layout, raw: Any) -> Any:
    if layout["kind"] == "array":
        if raw.dtype.is_floating:  # a ReLU may turn NaN into 0
            raw = tf.debugging.check_numerics(raw, "The observation is not finite")
        return tf.reshape(raw, [-1, *shape_of(layout)])
    if layout["kind"] == "one_hot":
        digits = tf.reshape(raw, [-1, len(layout["sizes"])]) - layout["starts"]
        tf.debugging.Assert(tf.reduce_all((digits >= 0) & (digits < layout["sizes"])), ["Outside its space:", raw])
        return tf.concat([tf.one_hot(digits[:, index], size) for index, size in enumerate(layout["sizes"])], axis=1)
    parts = {key: _converted(part, raw[key]) for key, part in layout["parts"] if part["kind"] != "text"}
    if layout["kind"] == "joined":
        return tf.concat(list(map(flattened, parts.values())), axis=1)
    entries: dict[str, tf.Tensor] = {}
    for key, inner in parts.items():
        entries |= {f"{key}/{name}": each for name, each in inner.items()} if type(inner) is dict else {str(key): inner}
    return entries
