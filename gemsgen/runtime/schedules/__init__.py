"""The Triton side of a launch: the loops round an op's body, and its loads and stores."""
