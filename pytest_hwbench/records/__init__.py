"""The versioned JSON formats, and the files that hold them."""
