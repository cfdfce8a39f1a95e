"""Fitting the constants of `planning/step_time.py` to others' measurements, and checking them."""
