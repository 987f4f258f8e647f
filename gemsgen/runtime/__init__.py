"""What generated ops need at run time. It is copied into each package and never imports gemsgen.

A call goes through `dispatch/`, `planning/` and `launch/`, in that order. These words recur:

- formula: the expression in an op's spec. A step is one operation in it.
- body: the op's generated `@triton.jit` function, which computes the formula on one tile.
- schedule: the Triton kernel that finds each program's tile, calls the body and stores what it returns.
- `bind`: the op's generated Python function, which checks the arguments and works out dtypes and shapes.
- plan: the launches and allocations that are cached for calls with the same dtypes and layouts.
- half: float16 or bfloat16.
- vote: a test of a whole tile, such as `functions.anywhere`, which makes its warps wait for each other.
"""
