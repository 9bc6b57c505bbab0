"""Connectomes: reading them, mapping them between atlases, and their features."""
