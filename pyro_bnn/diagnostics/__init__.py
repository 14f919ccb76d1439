"""Posteriors side by side: a table, its text, and plots. Nothing here changes a posterior."""
