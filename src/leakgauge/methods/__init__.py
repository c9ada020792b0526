"""What is built from the records: a tuned model, or synthetic text."""
