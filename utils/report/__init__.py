"""Creates tables, figures and HTML pages from finished runs."""
