"""Method-style hooks, as other trainers name them."""
