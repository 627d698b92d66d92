"""One adapter for each thing that exists only in Python. Each tells the recorder; none judges or changes anything."""
