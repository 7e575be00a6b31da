"""What `longfold eval` and the demo measure: the damage that a format does, and the bytes that it takes."""
