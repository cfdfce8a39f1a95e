"""What a side sees: its ref, its environment and its private files."""
