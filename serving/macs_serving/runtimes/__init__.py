"""The runtimes: thin adapters with arrays in and arrays out, and the choice between them."""
