"""What hardware is here, and who is using it."""
