"""The workloads' data: where it is, how it is read, and the order that it comes in."""
