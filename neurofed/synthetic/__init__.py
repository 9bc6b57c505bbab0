"""The demo cohort: generated scans that belong to nobody."""
