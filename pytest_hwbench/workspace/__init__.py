"""What a side sees: its own files, and no way to change the user's."""
