"""One module a file format, with its detection, reader and writer."""
