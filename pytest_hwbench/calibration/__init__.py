"""`hwbench calibrate`: how often the gate errs on this machine."""
