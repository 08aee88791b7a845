"""Setting a module's weights from labelled rows, one layer at a time.

`wiring` finds what follows each layer, `selection` which layers are set, and `layout` how their
responses are pooled. `reading` gives what enters one. `setting` runs through them, with `hidden`
and `head`. `callback` holds what concerns a skorch net.
"""
