"""What a model is, as data: the built-in recipes and the tables that check them."""
