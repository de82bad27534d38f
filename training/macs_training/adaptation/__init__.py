"""Fitting a model to a new volume: weighing sources, distilling a student, and fine-tuning."""
