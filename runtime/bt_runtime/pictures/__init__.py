"""Results as pictures: overlays, and the report that is made of them."""
