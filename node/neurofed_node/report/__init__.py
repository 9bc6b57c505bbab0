"""A site's own report, and the look that it shares with the run's."""
