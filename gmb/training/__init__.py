"""Model training: configuration, crop sampling, losses, the training loop and run directories."""
