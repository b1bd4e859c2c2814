"""Reads a column's cells as numbers, flags, names or texts. A cell that does not fit is refused, with its row."""

import reprlib
import unicodedata
from collections.abc import Iterable

import numpy as np
import pandas
from pandas.api.types import is_bool_dtype, is_numeric_dtype

from dopamine_lm.envs.observations import LARGEST_FLOAT32
from dopamine_lm.envs.rows import Kind, label
from dopamine_lm.errors import UserError
from dopamine_lm.offline.frames import TEXT, holds_lists

MOST_CATEGORIES = 1000
_FEWEST_WORDS_OF_TEXT = 4  # in the mean
_CELLS_THAT_DECIDE = 1000  # a column's kind
_FLAGS = {"true": 1, "false": 0, "yes": 1, "no": 0, "1": 1, "0": 0, "1.0": 1, "0.0": 0}
_NO_VALUE = ("", "-", "?", "na", "n/a", "#n/a", "nan", "null", "none")
_NUMBER = r"[-+]?[\d.,]+([eE][-+]?\d+)?"
# These include dates, amounts and percentages, which must not become categories without a word.
_LIKE_A_NUMBER = "[-\u2212+($€£¥ ]*[.,]?\\d[-+\\d.,:/' \u00a0\u202feET]*[%)$€£¥]?[A-Za-z]{0,3}"
_DECIMAL_COMMA = r"[-+]?(0,\d+|\d+,(\d{1,2}|\d{4,})|\d{4,},\d+)([eE][-+]?\d+)?"  # 1,234 may be a thousand
_ADVICE_ON_NUMBERS = (
    "Save numbers without thousands separators, units or dates, or give the column another kind in Dataset.column_kinds"
)


def kind_of(cells: pandas.Series) -> Kind:
    """Most cells decide, so that one slip does not turn numbers into categories."""
    if is_bool_dtype(cells) or isinstance(cells.dtype, pandas.CategoricalDtype):
        return "category"
    if holds_lists(cells) or _mostly(cells, _LIKE_A_NUMBER):
        return "number"
    distinct = pandas.Series(texts(cells).unique())
    is_short = distinct.str.count(r"\S+").mean() < _FEWEST_WORDS_OF_TEXT
    return "category" if is_short and len(distinct) <= MOST_CATEGORIES else "text"


def kind_of_actions(cells: pandas.Series) -> Kind:
    """'10%' and '20%' are names of actions."""
    return "number" if not is_bool_dtype(cells) and _mostly(cells, _NUMBER) else "category"


def have_decimal_commas(columns: Iterable[pandas.Series]) -> bool:
    of_text = (cells for cells in columns if not (is_numeric_dtype(cells) or holds_lists(cells)))
    return any(texts(cells).str.fullmatch(_DECIMAL_COMMA).any() for cells in of_text)


def texts(cells: pandas.Series) -> pandas.Series:
    return cells.astype(TEXT).fillna("").str.strip()


def is_empty(cells: pandas.Series) -> np.ndarray:
    is_missing = cells.isna() if is_numeric_dtype(cells) or holds_lists(cells) else texts(cells) == ""
    return is_missing.to_numpy(bool)


def numbers(cells: pandas.Series, decimal_commas: bool) -> np.ndarray:
    """Returns [N] floats, or [N, ...] for cells that hold lists."""
    require_filled(cells)
    if holds_lists(cells):
        return _stacked(cells)
    written = cells
    if not is_numeric_dtype(cells):
        written = texts(cells).str.lower().replace({"true": "1", "false": "0"})
        if decimal_commas:  # then a point parts thousands, or is a slip
            written = written.str.replace(".", "?").str.replace(",", ".")
    values = pandas.to_numeric(written, errors="coerce").to_numpy(float, na_value=np.nan)
    require(cells, np.abs(values) <= LARGEST_FLOAT32, f"is no finite number. {_ADVICE_ON_NUMBERS}")
    return values


def flags(cells: pandas.Series) -> np.ndarray:
    require_filled(cells)
    values = texts(cells).str.lower().map(_FLAGS).to_numpy(float, na_value=np.nan)
    require(cells, ~np.isnan(values), "should be true or false, or 1 or 0")
    return values == 1


def names(cells: pandas.Series) -> np.ndarray:
    """Returns [N] strings."""
    require_filled(cells)
    places, distinct = pandas.factorize(texts(cells) if holds_lists(cells) else cells)
    return np.array(list(map(label, distinct)), object)[places]


def categories(cells: pandas.Series) -> np.ndarray:
    """Like `names`, and refuses the rarer of two that look like spellings of one."""
    values = names(cells)
    usual: dict[str, str] = {}
    for name in pandas.Series(values).value_counts().index:
        spelling = usual.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)
        if spelling != name:
            require(cells, values != name, f"may be a spelling of {spelling!r}. Write them alike, or rename one")
    return values


def times(cells: pandas.Series) -> np.ndarray:
    """Returns [N] numbers that are in the order of the cells' numbers or dates."""
    require_filled(cells)
    if _mostly(cells, _NUMBER):
        values = pandas.to_numeric(cells, errors="coerce")
    else:
        values = pandas.to_datetime(texts(cells), errors="coerce", format="ISO8601", utc=True)
    advice = "To keep the rows in the file's order, set Dataset.columns = {'step': None}"
    require(cells, values.notna().to_numpy(bool), f"should be a number, or a date such as 2024-12-31. {advice}")
    return pandas.factorize(values, sort=True)[0]


def require_filled(cells: pandas.Series, may_be_empty: np.ndarray | bool = False) -> None:
    is_missing = is_empty(cells) & ~np.asarray(may_be_empty)
    if is_missing.any():
        place = place_of(cells.index, int(is_missing.argmax()))
        raise UserError(f"{place}: the cell of {cells.name!r} is empty, and we will not guess its value. Fill it in.")


def require(cells: pandas.Series, is_fit: np.ndarray, complaint: str) -> None:
    """Refuses the first cell that is not fit."""
    if not is_fit.all():
        row = int(is_fit.argmin())
        cell = reprlib.repr(str(cells.iloc[row]))
        raise UserError(f"{place_of(cells.index, row)}: the cell of {cells.name!r}, {cell}, {complaint}.")


def place_of(index: pandas.MultiIndex, row: int) -> str:
    source, number = index[row]
    return f"{source}, row {number}"


def _mostly(cells: pandas.Series, pattern: str) -> bool:
    if is_numeric_dtype(cells):
        return True
    written = texts(cells)
    values = written[~written.str.lower().isin(_NO_VALUE)].head(_CELLS_THAT_DECIDE)
    return 2 * values.str.fullmatch(pattern).sum() >= max(1, len(values))


def _stacked(cells: pandas.Series) -> np.ndarray:
    def as_array(cell: object) -> np.ndarray:
        try:
            return np.array(cell, float)
        except (TypeError, ValueError):
            return np.array(np.nan)

    arrays = list(map(as_array, cells))
    is_fit = [each.shape == arrays[0].shape and (np.abs(each) <= LARGEST_FLOAT32).all() for each in arrays]
    require(cells, np.array(is_fit), "should be a list of finite numbers, as long as the first")
    return np.stack(arrays)
