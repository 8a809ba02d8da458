"""Ceph RBD images as sources and targets, through librados and librbd."""
