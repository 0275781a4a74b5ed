"""What is joined to the rows of the sources: labels, attached files, and what paths say."""
