# PACE (Liao, Tsiligkaridis and Kulis, 2022): CORAL, then 32 rounds of 200 steps of a linear probe.
model = dict(
    labeller=dict(
        preset="probe_rounds",
        rounds=30,
        thresholds=(0.9, 0.8, 0.7),
        source_threshold=0.8,
    ),
    terms=dict(target=dict(type="mmplda.ClsTarget", preset="target")),
)
train_cfg = dict(max_iters=6800, burn_in=400 / 6800, alignment=dict(whitening=None, coral="always"))
