"""Where a response lives, and expectations over it."""
