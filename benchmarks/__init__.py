"""Measures distcap beside its peers and the hardware. docs/performance.md has the method and results."""
