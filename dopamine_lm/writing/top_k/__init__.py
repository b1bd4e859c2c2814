"""Steers a frozen model among its likeliest tokens, with a small head. A step is a token."""
