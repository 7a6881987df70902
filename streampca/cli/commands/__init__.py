"""The commands as complete jobs, with outputs and a summary, for the shell and for configs."""
