"""One module per command. ``base.py`` has their shared run sequence, and ``registry.py`` lists them."""
