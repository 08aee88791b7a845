"""Setting a module's weights from labelled rows, one layer at a time.

`wiring` finds what follows each layer, `selection` which layers are set, and `layout` how their
responses are pooled. `reading` and `patches` give what enters one. `initialization` runs through
them, with `hidden`, `batch_norms` and `output_layer`. `head` finds that last layer and reads its
outputs as y. `callback` holds what concerns a skorch net.
"""
