"""Starting, pausing and ending process trees, here or on other nodes."""
