"""What is searched: the catalogue, generations and their lifecycle."""
