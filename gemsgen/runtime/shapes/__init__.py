"""The dtypes, shapes and strides that eager PyTorch gives a formula's steps, without any data."""
