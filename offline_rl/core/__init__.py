"""Episodes, columns and specs, and the small tools that every layer uses. No torch here."""
