"""Arguments in, output and exit codes out. The only code that prints."""
