"""The passes that keep the promises of docs/precision.md on sums, scalars and integers."""
