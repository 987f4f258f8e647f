"""How a call reaches its plan: directly, or through autograd, `torch.func` or `torch.library`."""
