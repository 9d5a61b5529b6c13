"""`streamk bench`: the public call against stock PyTorch, on classes of shapes drawn from a seed."""
