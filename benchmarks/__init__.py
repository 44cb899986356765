"""Measures stepstore beside its peers. docs/reference/benchmarks.md gives the method."""
