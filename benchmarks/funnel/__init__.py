"""What the caller gets."""
