"""Where a pipeline runs: Beam's options, local workers, and shipping to a cluster's."""
