"""The built-in network, described once for every framework."""
