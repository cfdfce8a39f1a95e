"""`hwbench explain`: what torch.profiler's traces say of a step, and what grew between two."""
