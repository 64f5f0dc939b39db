# `adapt seg --backbone resnet18 --size small --method plda`, as a config to benchmark.
compose = dict(task="seg", network="light", method="plda", size="small")
