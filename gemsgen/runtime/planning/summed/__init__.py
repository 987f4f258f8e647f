"""Plans the schedule `summed`, which splits a reduction over programs."""
