"""What the harness itself costs: `python -m speed`. docs/speed.md has the figures."""
