"""Pure functions from measurements to a verdict. docs/verdicts.md gives the reasoning."""
