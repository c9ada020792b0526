"""A private classifier: noised class means start its head, and DP-SGD tunes it from there."""
