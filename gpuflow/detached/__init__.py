"""Runs that outlive the command or the program that starts them."""
