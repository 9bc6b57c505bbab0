"""A site's BIDS folder: its scans, its labels, and the split of its people."""
