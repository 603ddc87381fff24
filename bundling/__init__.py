"""Scripts that build and check the bundled models. They are not installed with the package."""
