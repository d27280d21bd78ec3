"""A short convolution along a sequence, with a filter for each channel."""
