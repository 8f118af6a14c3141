"""The types that every part shares: samples, runs of numbers, schemas and filters."""
