"""Answers a file of prompts, in order, and resumes after a kill."""
