"""The decoding of the job `records`: Examples and the rows of tables, with an inferred schema."""
