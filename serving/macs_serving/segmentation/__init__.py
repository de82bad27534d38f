"""Cells, and how well they match labelled ones."""
