"""Small utilities that every layer uses. They import nothing of alkajit but its errors."""
