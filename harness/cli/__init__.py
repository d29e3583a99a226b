"""The command line: parses arguments, prints, and sets the exit code. No other code prints."""
