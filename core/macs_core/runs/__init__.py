"""A run: its record, its folder, the labels that annotators save for it, and its history."""
