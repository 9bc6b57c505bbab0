"""Training and prediction on one machine."""
