"""`pdp inspect` and `pdp export`: what a checkpoint holds, and files to ship."""
