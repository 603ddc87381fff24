"""The HTTP server, its authentication and its routes."""
