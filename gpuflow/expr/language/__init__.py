"""The language of workflow files: its syntax, its interpreter and its built-in names."""
