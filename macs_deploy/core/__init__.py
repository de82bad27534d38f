"""What every stage shares: boxes, volumes, intensities, the model folder and errors."""
