"""Looking into the objects of a script, without changing them."""
