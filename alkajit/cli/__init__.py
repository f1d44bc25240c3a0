"""The `alkajit` command."""
