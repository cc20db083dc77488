"""The shuffle stage: merging the sorted runs of a split that has very many."""
