"""Each row times Fusewright and a peer in one run, and checks Fusewright's result. See docs/performance.md."""
