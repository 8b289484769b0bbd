"""Token runs become nodes, positions and packed rows. Nothing here knows a model."""
