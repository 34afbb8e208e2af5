"""The connectors that come with the library, and the default chain."""
