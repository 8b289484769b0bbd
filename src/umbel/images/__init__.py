"""From an image as people send it to the pixels that a vision tower takes."""
