"""Inside a command's launch: its keeper, and what each Python that it starts does."""
