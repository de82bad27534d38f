"""Crops, windows and augmentation."""
