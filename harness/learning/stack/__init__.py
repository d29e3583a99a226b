"""Like policies that learn as one, with their weights stacked."""
