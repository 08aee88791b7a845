"""Comparing networks: the rows that they share, what each layer costs, and their differences."""
