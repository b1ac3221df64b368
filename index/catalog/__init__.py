"""The catalogue: ads, campaigns, users and the workspace's small state, in SQL."""
