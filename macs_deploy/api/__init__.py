"""One function per command. Only this layer knows training, export and serving together."""
