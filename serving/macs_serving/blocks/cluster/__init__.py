"""`--cluster`: blocks on Ray."""
