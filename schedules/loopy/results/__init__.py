"""What is read from the messages of a run: beliefs, the evidence, best states and draws."""
