"""The System One API over HTTP. It holds no model logic."""
