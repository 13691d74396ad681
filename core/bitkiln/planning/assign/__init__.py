"""Giving each tensor its role and its codec."""
