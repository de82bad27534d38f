"""A queue in the formats of annotation tools, and labels back from them."""
