"""The workers that have joined, and what is known of them."""
