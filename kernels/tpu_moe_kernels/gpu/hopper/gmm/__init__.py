"""The grouped matmul. Start at `kernel.py`, which says what it computes.

Before the launch
    plan.py           pads the rows, and describes the problem to
    tiles.py          the cost model, which picks the tiles

In each block, which stays on its SM until the tiles run out
    kernel.py         gives each warpgroup its role
    schedule.py       which tile comes next, for both roles
    stages.py         the stages in SMEM that the roles share, behind `../ring.py`'s barriers
    producer.py       one warpgroup fills stages: rows by `../async_gather.py`, and
    weights.py        each format by its `Reader`, which also turns a stage into wgmma's operand
    consumer.py       the other warpgroups multiply the stages, by wgmma or by one of
        warp_product.py     decoded weights and up to 16 rows
        fp8_product.py      fp8 rows
        exact_product.py    weights whose scales do not fit a 16-bit float
    row_consumer.py   in place of `consumer.py` for tall fp8 tiles

For each finished tile
    epilogue.py       scales, biases and addends, then `activation.py`
    stores.py         writes the results, and the pre-activations if they are saved
"""
