"""From timelines, stacks, operators and counts to the causes of a regression."""
