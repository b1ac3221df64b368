"""The DPIFrame executor beside its peers."""
