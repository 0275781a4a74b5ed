"""Finding source files, and one reader for each format. Every reader yields jobs that make tables."""
