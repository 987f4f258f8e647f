"""The intermediate representation: its graph, its tables of dtypes and functions, and its passes.

A *step* is one operation of a formula, and its *type* is the dtype, shape and strides that eager gives it. A
dtype's *kind* is bool, integral, floating or complex. A *call* is one call of the generated op.
"""
