"""From labelled rows to an adapter, and how well a model answers them."""
