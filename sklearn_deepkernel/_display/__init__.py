"""Plots and tables, made from fitted attributes only."""
