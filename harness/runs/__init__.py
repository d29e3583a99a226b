"""Writes and reads run directories: results, checkpoints, code and their copy in a bucket."""
