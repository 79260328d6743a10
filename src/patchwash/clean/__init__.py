"""Locators, fillers and the Cleaner that joins them."""
