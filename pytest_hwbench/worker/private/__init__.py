"""Inside a launch: private files, and holding back what it would publish."""
