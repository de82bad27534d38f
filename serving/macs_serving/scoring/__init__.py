"""From a pass over a volume to stored scores, a queue of patches and its report."""
