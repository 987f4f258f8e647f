"""What generated ops need at run time. Each package has a copy of the runtime, which never imports gemsgen.

A call goes through these folders in order:

- `dispatch/` gives a call to autograd, `vmap` or a tracer if one has to see it, or else looks for a shortcut.
- `planning/` runs the op's `bind`, with the rules for dtypes and shapes in `shapes/`, and makes a plan.
- `launch/` compiles and starts a kernel of `schedules/`, which calls the op's body on each tile.

`arithmetic/` and `special/` have the functions that bodies call. These words recur:

- formula: the expression in an op's spec. A step is one operation in a formula.
- body: the op's generated `@triton.jit` function, which computes the formula on one tile.
- schedule: the Triton kernel that finds each program's tile, calls the body and stores the body's values.
- `bind`: the op's generated Python function, which checks the arguments and works out dtypes and shapes.
- statistic: the result of a reduction, as a small tensor that later steps load.
- projection: a matmul that a formula reduces, and that exists one block of rows at a time.
- plan: the allocations and launches that follow from a call's dtypes and layouts.
- shortcut: a plan that is recorded as a Python function, for later calls that the planner would treat alike.
- half: float16 or bfloat16.
- vote: a test of a whole tile, such as `functions.anywhere`, which makes warps wait for each other.
"""
