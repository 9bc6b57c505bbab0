"""What the coordinator, the nodes and the command line share. Nothing here imports torch."""
