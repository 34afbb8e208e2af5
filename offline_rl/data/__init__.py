"""From files to episodes, and back. No torch here."""
