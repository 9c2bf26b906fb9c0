"""Convert the user's data to NumPy arrays, and read them a chunk of datasets at a time."""
