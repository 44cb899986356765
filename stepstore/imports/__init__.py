"""Brings older data up to date: another saver's threads, and what an earlier release stored."""
