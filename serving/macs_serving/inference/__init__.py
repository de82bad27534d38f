"""Runs a model over a volume: the plan, the block task, and the runtimes."""
