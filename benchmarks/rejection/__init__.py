"""Accuracy and rejection, beside a softmax network."""
