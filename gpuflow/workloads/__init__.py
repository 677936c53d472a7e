"""The kinds of job: from a workflow's keys to what the engine runs."""
