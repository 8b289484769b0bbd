"""Tables in and out, and the columns that answers add to them."""
