"""What runs inside worker processes. It needs only the standard library and torch."""
