"""What a pytest run and `hwbench run` share, from their options to their reports."""
