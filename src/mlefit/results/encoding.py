"""Convert Python values to JSON and numeric arrays, and back without executing stored code."""

from __future__ import annotations

import datetime
import decimal
import uuid
from collections import namedtuple
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from ..data.columns import as_series
from ..data.pytree import Shared
from ..errors import DataError

if TYPE_CHECKING:
    import pandas as pd

# Tag -> a type that is stored as its `str`. A datetime is also a date, and so comes first.
_TEXT_TYPES: dict[str, type] = {
    "datetime": datetime.datetime, "date": datetime.date, "time": datetime.time,
    "decimal": decimal.Decimal, "uuid": uuid.UUID,
}  # fmt: skip


class Placeholder:
    """Stands for an array of parameters in a stored pytree."""


def encode_value(value: object, arrays: dict[str, np.ndarray]) -> object:
    """Return `value` as a JSON scalar or as `[tag, *fields]`, and add its arrays to `arrays`."""
    import pandas as pd

    def encode_tagged(*fields: object) -> list:
        return [encode_value(field, arrays) for field in fields]

    if isinstance(value, np.generic) and value.dtype.kind in "biufU":
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Placeholder):
        return ["slot"]
    if isinstance(value, Shared):
        return encode_tagged("shared", value.value)
    if isinstance(value, bytes):
        return ["bytes", value.hex()]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return encode_tagged("record", type(value).__name__, list(value._fields), list(value))
    if isinstance(value, list | tuple):
        return encode_tagged("list" if isinstance(value, list) else "tuple", *value)
    if isinstance(value, dict):
        return encode_tagged("dict", list(value), list(value.values()))
    if isinstance(value, pd.MultiIndex):
        return encode_tagged("levels", *map(value.get_level_values, range(value.nlevels)))
    if isinstance(value, pd.Index):
        return encode_tagged("index", value.name, *_decompose_index(value))
    if isinstance(value, pd.Timestamp | pd.Interval | pd.Period | datetime.timedelta):
        return encode_tagged("first", pd.Index([value]))
    for tag, text_type in _TEXT_TYPES.items():
        if isinstance(value, text_type):
            return [tag, str(value)]
    if value is pd.NA or value is pd.NaT:
        return None
    if (series := as_series(value)) is not None:
        return encode_tagged("series", pd.Index(series))
    if not hasattr(value, "__array__"):
        raise DataError(f"{value!r} cannot be saved. Make it a string or a number before fitting.")
    if (array := np.asarray(value)).dtype.kind in "OT":
        return encode_tagged("objects", array.shape, array.ravel().tolist())
    arrays[name := f"array{len(arrays)}"] = array
    return ["array", name]


def _decompose_index(index: pd.Index) -> list:
    """Return the kind of `index`, then the arguments of its constructor in `decode_value`."""
    import pandas as pd

    if isinstance(index, pd.CategoricalIndex):
        return ["categorical", index.codes, index.categories, index.ordered]
    if isinstance(index, pd.IntervalIndex):
        return ["interval", index.left, index.right, index.closed]
    if isinstance(index, pd.PeriodIndex):
        return ["period", index.asi8, index.freqstr]
    if getattr(index, "tz", None):
        return ["zoned", index.tz_convert(None), _get_zone_name(index.tz)]
    if isinstance(index.dtype, np.dtype) and index.dtype.kind != "O":
        return ["plain", index.to_numpy()]
    nullable_types = pd.arrays.IntegerArray, pd.arrays.FloatingArray, pd.arrays.BooleanArray
    if isinstance(index.array, nullable_types):
        return ["nullable", index.tolist(), index.dtype.name]
    return ["plain", index.tolist()]


def _get_zone_name(zone: datetime.tzinfo) -> str:
    """Return a name that pandas reads. A dateutil zone has only the path of its file."""
    if (offset := zone.utcoffset(None)) is not None:
        return str(datetime.timezone(offset))
    if not type(zone).__module__.startswith("dateutil"):
        return str(zone)
    _, *name = repr(zone).rstrip("')").replace("('", "zoneinfo/").rsplit("zoneinfo/", 1)
    return f"dateutil/{name[0]}" if name else "tzlocal()"


def decode_value(encoded: object, arrays: dict[str, np.ndarray]) -> Any:
    """Invert `encode_value`."""
    import pandas as pd

    if not isinstance(encoded, list):
        return encoded
    tag, *fields = (decode_value(field, arrays) for field in encoded)
    if tag in _TEXT_TYPES:
        return getattr(_TEXT_TYPES[tag], "fromisoformat", _TEXT_TYPES[tag])(*fields)
    if tag == "index":
        name, kind, *arguments = fields
        constructors: dict[str, Callable] = {
            "categorical": pd.Categorical.from_codes,
            "interval": pd.IntervalIndex.from_arrays,
            "period": lambda ordinals, freq: pd.PeriodIndex.from_ordinals(ordinals, freq=freq),
            "zoned": lambda times, zone: times.tz_localize("UTC").tz_convert(zone),
            "nullable": pd.array,
            "plain": lambda values: values,
        }
        return pd.Index(constructors[kind](*arguments), tupleize_cols=False).rename(name)
    decoders: dict[str, Callable] = {
        "slot": Placeholder,
        "shared": Shared,
        "bytes": bytes.fromhex,
        "record": lambda name, names, values: namedtuple(name, names)(*values),
        "list": lambda *values: list(values),
        "tuple": lambda *values: values,
        "dict": lambda keys, values: dict(zip(keys, values)),
        "levels": lambda *levels: pd.MultiIndex.from_arrays(levels),
        "first": lambda index: index[0],
        "series": lambda index: index.array,
        "objects": lambda shape, values: np.fromiter(values, object).reshape(shape),
        "array": arrays.__getitem__,
    }
    return decoders[tag](*fields)
