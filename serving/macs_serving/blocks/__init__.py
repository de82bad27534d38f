"""The block engine, which does any task over a volume of any size. It knows nothing of models."""
