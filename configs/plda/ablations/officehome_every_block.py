# The paper's "each residual block", read literally: all 16 of a ResNet-50's.
_base_ = "officehome_guided.py"

model = dict(
    plda=dict(
        sites=[
            f"backbone.layer{stage}.{block}"
            for stage, blocks in enumerate([3, 4, 6, 3], 1)
            for block in range(blocks)
        ]
    )
)
