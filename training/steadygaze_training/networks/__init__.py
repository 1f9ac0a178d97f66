"""The classifiers that a bundle is made of."""
