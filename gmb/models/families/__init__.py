"""One module per model family, each with an entry in `gmb.models.registry.FAMILIES`.

A module defines `build_encoder_decoder(architecture, class_count)`. The encoder maps images to a list of feature maps,
shallowest first, and the decoder maps that list to logits.
"""
