"""One run: plan, decide what a rerun does, build the pipeline, summarize."""
