"""Annotators' corrections: where they are found, how they are kept, and the page that shows them."""
