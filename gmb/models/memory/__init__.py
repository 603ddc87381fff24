"""Memory banks and their update rules."""
