"""Running models over data without training them."""
