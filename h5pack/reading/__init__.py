"""Stores and their views, the order of an epoch, and batches."""
