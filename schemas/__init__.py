"""What each source and each output looks like: declarations and checks, no I/O."""
