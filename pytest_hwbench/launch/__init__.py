"""Starting, pacing and ending workers."""
