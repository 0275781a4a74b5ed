"""What the reading commands find out: plain records and text, never printed here."""
