"""What a method, a fitter and a source are, and the plan that joins them."""
