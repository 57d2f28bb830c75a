"""Results as tables, pictures, pages and masks."""
