"""Reads other people's networks. Nothing here runs code from a file."""
