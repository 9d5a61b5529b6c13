"""A product as given hardware would sum it, on the CPU or on any GPU."""
