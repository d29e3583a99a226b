"""A checked study in, a private Ray cluster and a Tune experiment out."""
