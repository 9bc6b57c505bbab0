"""The coordinator: membership, the run queue, and aggregation. It never imports torch."""
