"""Few-shot correction of a model from point annotations."""
