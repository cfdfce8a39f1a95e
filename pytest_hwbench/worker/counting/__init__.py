"""Counting a step's work operator by operator, with no clock."""
