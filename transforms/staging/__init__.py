"""The staging folder, through which the stages pass bulk data and reach the launcher."""
