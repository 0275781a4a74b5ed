"""Turning sources into a store: the plan, the pipeline, checkpoints, parts and clusters."""
