"""Gymnasium environments and their spaces."""
