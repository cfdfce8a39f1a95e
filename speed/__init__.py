"""What the harness itself costs: `python -m speed`. docs/calibration.md has the figures."""
