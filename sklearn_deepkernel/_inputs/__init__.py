"""The user's data as batches."""
