"""Tables of numpy columns. Code that touches every rank uses the columns; code about a few uses row objects."""

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

Column = NDArray[Any]
_Value = TypeVar("_Value")
_GROWTH = 1.5


class _Declared(NamedTuple):
    dtype: DTypeLike
    default: Any
    shape: tuple[int, ...]

    def make(self, rows: int) -> Column:
        shape = rows, *self.shape
        return np.full(shape, self.default, self.dtype) if self.default else np.zeros(shape, self.dtype)


def column(dtype: DTypeLike, default: Any = 0, shape: tuple[int, ...] = ()) -> Column:
    """Declare a column of a Table, either in its class or on the instance before `Table.__init__`."""
    return cast(Column, _Declared(dtype, default, shape))


class Table:
    """A set of columns of equal length. Do not keep a reference to a column: growing the table replaces it."""

    def __init__(self) -> None:
        named = {name: value for owner in (*type(self).__mro__[::-1], self) for name, value in vars(owner).items()}
        self._declared = {name: value for name, value in named.items() if isinstance(value, _Declared)}
        self._whole = {name: declared.make(0) for name, declared in self._declared.items()}
        self._length = self._capacity = 0
        vars(self).update(self._whole)

    def __len__(self) -> int:
        return self._length

    def extend(self, count: int) -> int:
        """Add `count` rows with default values, and return the index of the first."""
        first, self._length = self._length, self._length + count
        if self._length > self._capacity:
            self._capacity = max(self._length, int(self._capacity * _GROWTH))
            for name, declared in self._declared.items():
                self._whole[name] = declared.make(self._capacity)
                self._whole[name][:first] = vars(self).pop(name)
        vars(self).update({name: whole[: self._length] for name, whole in self._whole.items()})
        return first

    def reset(self, rows: int | slice | Column, *, but: tuple[str, ...] = ()) -> None:
        for name, declared in self._declared.items():
            if name not in but:
                self._whole[name][rows] = declared.default


class Sorted(Table):
    """A table that is sorted by a unique key. A row's index changes when other rows are added or removed."""

    key = column(np.int64)

    def find(self, keys: Column) -> Column:
        """Return the index of each key, or -1 for one that is absent."""
        if not len(self):
            return np.full(len(keys), -1)
        places = np.minimum(self.key.searchsorted(keys), len(self) - 1)
        return np.where(self.key[places] == keys, places, -1)

    def insert(self, keys: Column) -> None:
        """Add a row for each key. The keys must be sorted, unique and not yet in the table."""
        new = np.zeros(len(self) + len(keys), bool)
        new[self.key.searchsorted(keys) + np.arange(len(keys))] = True
        columns = {name: declared.make(len(new)) for name, declared in self._declared.items()}
        for name, values in columns.items():
            values[~new] = vars(self)[name]
        columns["key"][new] = keys
        self._become(columns)

    def remove(self, places: slice | Column) -> None:
        kept = np.ones(len(self), bool)
        kept[places] = False
        if not kept.all():
            self._become({name: vars(self)[name][kept] for name in self._declared})

    def _become(self, columns: dict[str, Column]) -> None:
        self._whole, self._length, self._capacity = columns, len(columns["key"]), len(columns["key"])
        vars(self).update(columns)


class _Row(Protocol):
    @property
    def table(self) -> Table: ...

    @property
    def row(self) -> int: ...


class Cell(Generic[_Value]):
    """An attribute of a row object, whose value is stored in the table's column of the same name."""

    def __init__(self, kind: type[_Value] | None = None) -> None:
        self._kind: Any = kind

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, view: _Row, owner: type | None = None) -> _Value:
        value = getattr(view.table, self._name).item(view.row)
        return self._kind(value) if self._kind else value  # type: ignore[no-any-return]

    def __set__(self, view: _Row, value: _Value) -> None:
        getattr(view.table, self._name)[view.row] = value


def run_starts(values: Column) -> Column:
    """Return a mask of the values that differ from the value before them. The first always does."""
    starts = np.empty(len(values), bool)
    starts[:1] = True
    np.not_equal(values[1:], values[:-1], out=starts[1:])
    return starts


def spans(firsts: Column, counts: Column) -> Column:
    """Return the concatenated ranges that start at `firsts` and have the lengths `counts`."""
    ends = counts.cumsum()
    return np.asarray(np.repeat(firsts - ends + counts, counts) + np.arange(ends[-1] if len(ends) else 0))


def picked(views: Sequence[_Value], rows: Column) -> list[_Value]:
    """Return the items of `views` that an array of indices, or a mask, selects."""
    return list(map(views.__getitem__, (np.flatnonzero(rows) if rows.dtype == bool else rows).tolist()))


def marked(rows: Column, length: int) -> Column:
    mask = np.zeros(length, bool)
    mask[rows] = True
    return mask


def distinct(values: Column) -> Column:
    """Return the distinct values, sorted. np.unique would hash them first, which is several times slower."""
    ordered = np.sort(values)
    return np.asarray(ordered[run_starts(ordered)])
