"""What `umbel verify` and `umbel bench` measure."""
