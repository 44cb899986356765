"""Measures stepstore beside its peers. docs/benchmarks.md gives the method."""
