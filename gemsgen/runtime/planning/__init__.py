"""Works out the launches and allocations that a call needs, once for all the calls that look alike.

`plan.py` runs an op's `bind` function, which returns the `Call` of `call.py`. `core/` breaks the call into
jobs, and `launches.py` hands each job to a schedule. Each family of schedules has a folder: `pointwise/`,
`summed/` and `rows/`. `projections/` cuts the jobs of a call that has a matmul into blocks first. The result
is the list of steps in `executable.py`.
"""
