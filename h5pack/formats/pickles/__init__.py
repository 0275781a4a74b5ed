"""Pickles, joblib files and torch files, loaded behind an allow-list."""
