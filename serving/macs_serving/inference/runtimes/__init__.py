"""One module for each runtime. Each has a `Runner`, made from a `catalogue.Request`."""
