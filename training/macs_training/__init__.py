"""Networks, labelled data, and everything that fits weights."""
