"""Files and buckets, and the stores of models and generations in them."""
