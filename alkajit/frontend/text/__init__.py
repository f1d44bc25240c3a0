"""The frontend for formulas that are typed as text."""
