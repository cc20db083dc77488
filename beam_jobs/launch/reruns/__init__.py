"""What a run does about the data set that is there."""
