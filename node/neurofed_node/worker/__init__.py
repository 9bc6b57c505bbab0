"""The separate process in which a node touches its data."""
