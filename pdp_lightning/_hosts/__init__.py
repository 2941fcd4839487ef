"""Each host holds a `Run`, and only translates its own hooks into that one's calls."""
