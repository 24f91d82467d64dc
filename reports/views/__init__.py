"""Each module here turns one kind of result into a Report.

A view chooses what to say and in which words, and leaves layout to the terminal and the page. It builds the
JSON beside the text, so that programs and people get the same figures.
"""
