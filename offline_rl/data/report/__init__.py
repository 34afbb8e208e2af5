"""Shows what `inspect` finds: as text, and as one HTML page that needs no network."""
