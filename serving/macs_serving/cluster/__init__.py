"""`--cluster`: the block pipeline on Ray."""
