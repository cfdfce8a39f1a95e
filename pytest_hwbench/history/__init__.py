"""`hwbench history`: change points, creep and gaps in nightly results."""
