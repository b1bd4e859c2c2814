"""Experience storage and sampling, in NumPy. No TensorFlow here."""
