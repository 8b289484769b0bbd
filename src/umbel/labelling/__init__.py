"""`umbel label`: a job over a whole table, which loses nothing when it is stopped."""
