"""The short way through an update, for plain data once a stream is compiled and has settled.

It checks only types and shapes. The program itself counts any fault in the values, and the update
is then done again with every check, which finds the cause.
"""

import math
from typing import Any

import numpy as np

from factorgraph.indexes.matching import is_a
from factorgraph.schedules.recurrence.snapshot import Snapshot
from factorgraph.schedules.recurrence.stepper import Stepper

_ARRAY, _FLOAT, _new = np.ndarray, np.dtype(float), object.__new__
_SCALARS = (float, np.float64, int)


class FastPath:
    """Runs one step of a stepper whose buffer is that of the latest beliefs.

    Its methods return the new beliefs, or None to decline, having changed nothing.
    """

    def __init__(self, stepper: Stepper[Any]) -> None:
        self.stepper = stepper
        program, call, problem = stepper.program, stepper.call, stepper.problem
        recurrence = stepper.recurrence
        assert call is not None
        self._buffer, self._table, self._run = stepper.buffer, call.table, call.run
        self._faults, self._snapshot = stepper.buffer.data, recurrence.snapshot
        self._depth, self._repeats = len(stepper.slots), bool(program.repeated)
        #: For each place in the ring: its rows by key, and those of floats with their shapes.
        self._places = [
            (rows, {key: (row, row.shape) for key, row in rows.items() if row.dtype is _FLOAT})
            for rows in stepper.slots
        ]
        self._limit = min(stepper.limit, program.horizon)
        #: The bounds of each loop that is still in use, and how far back it reaches.
        self._bounds: list[tuple[int, int, int]] = []
        #: The bounds of the loops that the stream has left behind.
        self._past: list[int] = []
        for loop, phase in program.loops.items():
            start, stop = call.bounds(loop)
            if phase.steps.stop == program.horizon:
                self._bounds.append((start, stop, phase.reach or 0))
            else:
                self._past += [start, stop]
        plain = [reach for *_, reach in self._bounds] == [0] and not recurrence.random
        #: The bounds of a filter's one loop, if there is no more to aim and nothing to draw.
        self._alone = self._bounds[0][:2] if plain else None
        variables = problem.template.variables
        named = [key for key in program.rows if key in variables]
        self._codes = {
            name: {label: code for code, label in enumerate(variables[name].labels)}
            for name in named
            if variables[name].kind == "discrete"
        }
        #: The dimensions of each real's data, and the labels of the last.
        self._labels = {
            name: ((*program.rows[name].dims[1:], name), list(variables[name].labels))
            for name in named
            if name not in self._codes
        }
        self._required = {name for name in self._codes if problem.complete(name)}
        self._deferred = program.deferred

    def skip_first_phases(self) -> None:
        """Empty the loops of the first steps, which a checked update may have used."""
        for i in self._past:
            self._table[i] = 0

    def run(self, last: Any, data: Any, again: bool = False) -> Snapshot[Any] | None:
        """Run the step after the `last` beliefs on some data, or their own step `again` on none."""
        t = last.newest + 1 - again
        if type(data) is not dict or t >= self._limit:
            return None if data is not None else self.run(last, {})
        rows, floats = self._places[t % self._depth]
        if len(data) != len(rows) and not again:
            if not self._required <= data.keys():
                return None
            blanks = self.stepper.blanks
            for key in rows:
                if key not in data:
                    rows[key][...] = blanks[key]
        for name in data:
            value = data[name]
            if type(value) is _ARRAY and value.dtype is _FLOAT and name in floats:
                row, shape = floats[name]
                if value.shape != shape:
                    return self.decline(last)
                row[...] = value
            elif value is None and name in rows and name not in self._required:
                rows[name][...] = self.stepper.blanks[name]
            elif name not in rows or not self._put(name, rows[name], value):
                return self.decline(last)
        if self._alone:
            table, (start, stop) = self._table, self._alone
            table[start], table[stop] = t, t + 1
        else:
            self._aim(t)
        try:
            self._run()
        except Exception:  # from the audit of a user's function, which the checked way repeats
            return self.decline(last)
        if self._faults[0] or (self._repeats and self.stepper.unsettled()):
            return self.decline(last)
        found = _new(self._snapshot)  # as its constructor does, which would take a tenth longer
        found.stepper, found.newest, found.buffer = self.stepper, t, self._buffer.copy()
        found.before = last.before if again else last.buffer
        return found

    def observe(self, last: Snapshot[Any], data: Any) -> Snapshot[Any] | None:
        """Add whole values to the newest step, and run it again if it reads them."""
        t, rows = last.newest, self._places[last.newest % self._depth][0]
        if type(data) is not dict:
            return None
        for name, value in data.items():
            if (row := rows.get(name)) is None:
                return self.decline(last)
            if type(value) is _ARRAY and value.dtype is _FLOAT and value.shape == row.shape:
                row[...] = value
            elif not self._put(name, row, value):
                return self.decline(last)
            if not math.isfinite(sum(row.ravel().tolist())):
                return self.decline(last)
        if self._deferred >= data.keys():
            return self._snapshot(self.stepper, t, self._buffer.copy(), last.before)
        carried = self.stepper.carried
        self._buffer[carried] = last.before[carried]
        return self.run(last, {}, again=True)

    def decline(self, last: Snapshot[Any]) -> Snapshot[Any] | None:
        """Put back the buffer of the `last` beliefs, and return None."""
        self._buffer[:] = last.buffer
        return None

    def unlabelled(self, data: Any) -> Any:
        """Return data with their labels taken off, wherever those are in the stream's own order."""
        if is_a(data, "pandas", "Series"):
            return dict(zip(data.index.tolist(), data.tolist(), strict=True))
        if type(data) is not dict:
            return data
        return {name: self._values(name, value) for name, value in data.items()}

    def _aim(self, t: int) -> None:
        for start, stop, reach in self._bounds:
            self._table[start], self._table[stop] = t - reach, t + 1
        self.stepper.recurrence.draw(self.stepper, t)

    def _values(self, name: str, value: Any) -> Any:
        if type(value) is _ARRAY or name not in self._labels:
            return value
        dims, labels = self._labels[name]
        if is_a(value, "pandas", "Series"):
            return value.values if len(dims) == 1 and value.index.tolist() == labels else value
        if not is_a(value, "xarray", "DataArray") or value.dims not in (dims, dims[:-1]):
            return value
        coords = self.stepper.problem.axes.coords
        for dim, index in value.xindexes.items():
            own = index.to_pandas_index()
            if not (own.tolist() == labels if dim == name else own.equals(coords.get(dim))):
                return value
        return value.values if value.dims == dims else value.values[..., None]

    def _put(self, name: str, row: np.ndarray, value: Any) -> bool:
        if name in self._codes:
            code = (
                self._codes[name].get(value) if isinstance(value, str | int | np.integer) else None
            )
            if code is None or row.ndim:
                return False
            row[()] = code
        elif type(value) is np.ndarray and value.dtype.kind in "fiu" and value.shape == row.shape:
            row[...] = value
        elif type(value) in _SCALARS and row.shape == (1,):
            row[0] = value
        elif type(value) in (list, tuple) and row.shape == (len(value),):
            if not all(type(each) in _SCALARS for each in value):
                return False
            row[:] = value
        else:
            return False
        return True
