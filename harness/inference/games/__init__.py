"""Players, the seats that they take, and matches and tournaments between them."""
