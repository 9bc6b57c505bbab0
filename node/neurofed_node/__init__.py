"""The node: everything that runs at a site, beside its scans."""
