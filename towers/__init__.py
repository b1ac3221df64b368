"""What is learned: tables, fields, encoders, the retrieval model and the rankers."""
