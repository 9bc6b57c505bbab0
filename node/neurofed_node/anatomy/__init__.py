"""Structural scans, from a NIfTI file to a tensor on the plan's grid."""
