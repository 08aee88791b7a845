"""Setting a module's weights from labelled rows, one layer at a time.

`wiring` finds what follows each layer, `selection` decides which layers are set, `reading` gives
what enters one, and `setting` runs through them. `callback` holds what concerns a skorch net.
"""
