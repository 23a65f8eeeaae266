"""What PSGD and Muon share: optimizers whose direction is a function of a whole matrix.

A leaf holds one or more *layers*, each of which gets its own direction. Layers of one shape, from
all leaves, make a *stack*, which one compiled loop takes a *piece* at a time: it reads some layers'
momenta, gives each device its share, and writes their weights before it reads the next. A matrix
that is too large for a piece goes through in *blocks* of rows.

    layers     how a leaf is seen as layers, and a stack cut into pieces
    method     the interface for one layer's direction
    stack      which loop a stack takes
    loop       the loops over pieces and over blocks
    experts    a row of experts as one layer, so that they stay on their devices
    spreading  which device takes which layers, and keeps their state
    products   the precision of each matrix product
    step       the momentum, then the loop with the rounded write
    optimizer  the optax transformation around that step
    for_torch  the directions alone, of tensors that torch has stacked
"""
