"""The Triton side of a launch: the kernels that loop over an op's body, and their loads and stores."""
