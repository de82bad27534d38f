"""Annotators' corrections: finding them, keeping them, and showing them."""
