"""What adds up the batches."""
