"""Model folders, the contract of their graphs, and the plain way to run one."""
