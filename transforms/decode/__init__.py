"""The decode stage, which turns each unit of input into sorted chunks and a tally."""
