"""Spares a copy where a result is just a tensor that the formula has written to by index."""

from __future__ import annotations

from ..call import Call
from . import dependencies


def copied(call: Call) -> dict[int, int]:
    """The statistics that are written by index and only copied to a result, each with that result.

    The statistic's jobs then write the result itself. Both go by their positions in `Call.computed`.
    """
    found, values = {}, dependencies.of(call)
    for index, statistic in enumerate(call.statistics, len(call.results)):
        if statistic.picks and all(each.name != statistic.meta.name for each in call.saved):
            names = {name: each for name, each in call.tensors().items() if each.name == statistic.meta.name}
            readers = [each for each in call.destinations() if values[each.value].names & names.keys()]
            for value, result, steps, terms in readers if len(readers) == 1 and len(names) == 1 else ():
                is_whole = not (steps or terms or any(each.selection.steps for each in names.values()))
                is_alike = call.computed[result].meta.shape == statistic.meta.shape
                if is_whole and is_alike and values[value].is_copy:
                    found[index] = result
    return found
