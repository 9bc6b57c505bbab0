"""What the tests share: small datasets, scripted sites, and federations of real processes."""
