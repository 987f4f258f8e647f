"""The intermediate representation: its graph, its tables of dtypes and functions, and its passes."""
