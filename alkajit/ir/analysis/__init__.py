"""Analyses of a program. They compute facts about its nodes, and change nothing."""
