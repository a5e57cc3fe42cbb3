"""The three ways to take an expectation: in closed form, by integration and by simulation."""
