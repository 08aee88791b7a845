"""Setting a module's weights from labelled rows, one layer at a time.

`wiring` finds what follows each layer, `selection` decides which layers are set, `taps` reads
what enters one, and `setting` gives it weights. `rows` holds the rows that this takes.
"""
