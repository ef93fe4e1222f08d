"""Drawing and refitting bootstrap replicates, and the intervals and tests based on them."""
