"""Several learners: their collective operations, and the two ways to start them."""
