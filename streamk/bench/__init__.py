"""`streamk bench`: the public call against stock PyTorch, on shapes drawn from a seed."""
